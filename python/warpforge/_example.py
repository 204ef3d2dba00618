"""One call of a model: what extract() profiles, and what apply() checks and times."""

import copy
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import Error

FILE = "example.pt"


@dataclasses.dataclass
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str

    @classmethod
    def of(cls, inputs: Any, method: str) -> "Example":
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs), method)
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, method)

    @classmethod
    def read(cls, folder: Path) -> "Example":
        if not (folder / FILE).exists():
            raise Error(f"there is no {folder / FILE}: pass example_inputs")
        return cls(**torch.load(folder / FILE, weights_only=True))

    def save(self, folder: Path) -> None:
        """Only tensors and plain values, which can be read back without running code."""
        plain = (torch.Tensor, bool, int, float, str, type(None))
        if all(type(leaf) in plain for leaf in tree_leaves((self.args, self.kwargs))):
            # A view would bring its whole storage.
            torch.save(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), vars(self)), folder / FILE)

    def run(self, model: torch.nn.Module) -> tuple[Any, float]:
        """The output and the seconds. Every run starts from the same inputs and random numbers."""
        if any(module.training for module in model.modules()):
            raise Error("the model is in training mode: call model.eval() first")
        function = model if self.method == "forward" else getattr(model, self.method, None)
        if not callable(function):
            raise Error(f"a {type(model).__name__} has no method '{self.method}'")
        args, kwargs = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, (self.args, self.kwargs)))
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.no_grad(), torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            start = now()
            output = function(*args, **kwargs)
            return output, now() - start


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
