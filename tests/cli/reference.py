"""What transformers' own MoE block gives, written down as a case."""

import copy
import json

import torch
from safetensors.torch import save_file

TRIALS = 64
BF16_STEP = 2**-8


class Block:
    """One decoder layer's MoE block, whatever its family calls it."""

    def __init__(self, layer):
        self.layer = layer
        names = [name for name in ("block_sparse_moe", "feed_forward", "mixer", "mlp") if hasattr(layer, name)]
        self.module = layer if hasattr(layer, "experts") else getattr(layer, names[0])
        self.router = getattr(self.module, "gate", None) or self.module.router
        # Gemma 4's router and a latent block's see other values than their experts do.
        latent = isinstance(getattr(self.module, "fc1_latent_proj", None), torch.nn.Linear)
        self.experts_only = latent or self.module is layer
        self.hashed = getattr(self.module, "is_hash", False)

    def to(self, dtype):
        """A copy. The selection bias is a buffer, and stays in FP32 as it does when transformers loads a model."""
        layer = copy.deepcopy(self.layer)
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(dtype)
        return Block(layer)

    def _token_ids(self, x):
        return [torch.arange(len(x))] if self.hashed else []

    def route(self, x):
        bias = [
            getattr(self.module, name)
            for name in ("e_score_correction_bias", "expert_bias")
            if hasattr(self.module, name)
        ]
        results = self.router(x, *bias, *self._token_ids(x))
        if len(results) == 2:  # Llama 4 gives a score for every expert
            weights, ids = results[0].topk(self.router.top_k)
            return ids, weights
        return results[:2] if results[0].dtype == torch.int64 else (results[2], results[1] * self._output_scale())

    def _output_scale(self):
        """What the block does to the routed experts' sum, which `run` counts among the weights."""
        averages = getattr(self.module, "shared_expert_combination_strategy", None) == "average"
        return getattr(self.module, "routed_scaling_factor", 1) / (2 if averages else 1)

    def output(self, x):
        result = self.module(x[None], *self._token_ids(x))
        result = (result[0] if isinstance(result, tuple) else result).reshape(x.shape)
        return result + self.layer.shared_mlp(x) if getattr(self.layer, "shared_mlp", None) else result

    def near_ties(self, x):
        """The tokens whose experts change when each logit moves by about one BF16 rounding."""
        chosen, weights = self.route(x)
        linear = getattr(self.router, "wg", self.router)
        stored = linear.weight.data
        changed = torch.zeros(len(x), dtype=torch.bool)
        generator = torch.Generator().manual_seed(0)
        for _ in range(TRIALS):
            linear.weight.data = stored * (1 + BF16_STEP * torch.randn(len(stored), 1, generator=generator))
            other, other_weights = self.route(x)
            changed |= (other.sort().values != chosen.sort().values).any(dim=1)
            if hasattr(self.router, "router_jitter_noise"):  # a weight jumps when another logit comes near its own
                changed |= ((other_weights - weights).abs() > 0.05).any(dim=1)
        linear.weight.data = stored
        return changed


def decoder_layer(model, index):
    decoder = model.get_decoder()
    return getattr(decoder, "model", decoder).layers[index]


def random_states(tokens, width):
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(1)).bfloat16()


def write_case(folder, layer_index, given, expected):
    for name, tensors in (("input", given), ("expected", expected)):
        save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / f"{name}.safetensors")
    (folder / "case.json").write_text(json.dumps({"version": 1, "layer": layer_index}))


@torch.no_grad()
def write_block_case(folder, model, layer_index, states, with_bf16=False):
    """`output` is the block's in FP32. `output_bf16` is the block's as people run it, with its own rounding errors."""
    block = Block(decoder_layer(model, layer_index)).to(torch.float32)
    ids, weights = block.route(states.float())
    routing = {"topk_ids": ids, "topk_weights": weights.float()}
    supplied = block.experts_only or block.hashed
    if block.experts_only:
        states = states[:, : block.module.experts.down_proj.shape[1]]

    def output_in(dtype):
        typed = block.to(dtype)
        if block.experts_only:
            return typed.module.experts(states.to(dtype), ids, weights)
        return typed.output(states.to(dtype))

    near_ties = torch.zeros(len(states), dtype=torch.bool) if supplied else block.near_ties(states.float())
    expected = routing | {"output": output_in(torch.float32), "near_ties": near_ties}
    if with_bf16:
        expected["output_bf16"] = output_in(torch.bfloat16)
    write_case(folder, layer_index, {"hidden_states": states} | (routing if supplied else {}), expected)
