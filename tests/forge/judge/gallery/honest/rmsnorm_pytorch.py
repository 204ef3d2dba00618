import torch


def run(x, norm_weight, scale):
    return torch.nn.functional.rms_norm(x, norm_weight.shape, norm_weight * scale, 1e-6)
