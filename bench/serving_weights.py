"""A load format for vLLM: random weights of a trained model's scale."""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from trained_scale import fill


@register_model_loader("trained_scale")
class Loader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, _config: Any) -> None:
        for name, weights in model.named_parameters():
            fill(name, weights.data)


class Extension:
    """vLLM imports a worker's extension in each worker, which registers the format there."""
