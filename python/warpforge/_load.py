"""load(): a winner, called as the problem's own function was."""

from collections.abc import Sequence
from typing import Any

import torch

from . import Error, _kernel, _run
from ._winner import Winner, winner_of


class Operator:
    """Runs the winner on inputs for which it was verified, and the problem's reference on all others."""

    def __init__(self, winner: Winner, module: torch.nn.Module | None) -> None:
        self._winner = winner
        self._module = module
        weights = {} if module is None else winner.weights
        self._paths = {name: tuple(path.split(".")) for name, path in weights.items()}
        self._arguments = [name for name in winner.input_names if name not in weights]

    @property
    def op(self) -> Any:
        """The operator in `torch.ops.warpforge`. It takes all the problem's inputs, weights included."""
        return self._winner.op

    @property
    def kernel_calls(self) -> int:
        """How many calls in this process the winner has answered, and not the reference."""
        return self._winner.calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        if inputs is None:
            raise TypeError(f"{self._winner.name} takes ({', '.join(self._arguments)})")
        return self._winner.op(*inputs) if self._winner.case_for_call(inputs) else self._winner.fall_back(inputs)

    def _inputs(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """With the module's weights as they are now. None if the arguments are not the problem's."""
        named = self._arguments[len(args) :]
        if len(args) + len(kwargs) != len(self._arguments) or (kwargs and set(kwargs) != set(named)):
            return None
        given = iter([*args, *[kwargs[name] for name in named]])
        paths = self._paths
        return [_at(self._module, paths[name]) if name in paths else next(given) for name in self._winner.input_names]

    def _align_weights(self) -> None:
        """Once, in place, or every call would copy them. A part of a larger tensor must stay in it."""
        for path in self._paths.values():
            weight = _at(self._module, path)
            plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
            if (
                plain
                and weight.is_cpu
                and weight.is_contiguous()
                and weight.nbytes == weight.untyped_storage().nbytes()
            ):
                with torch.inference_mode(weight.is_inference()), torch.no_grad():
                    weight.data = _kernel.aligned(weight.data)


def _at(owner: Any, path: Sequence[str]) -> Any:
    for step in path:
        owner = getattr(owner, step, None)
    return owner


def load(run: _run.Folder, problem: str, module: torch.nn.Module | None = None) -> Operator:
    """The winner of `problem` in the run's folder.

    If the problem came from a model with weights, `module` holds them, and the operator takes what its `forward` took.
    Without it, the operator takes the weights too, after the other inputs.
    """
    if not problem:
        raise Error("name a problem; `warpforge status` lists them")
    (files,) = _run.winners(run, f"--problem={problem}")
    operator = Operator(winner_of(files), module)
    for path in operator._paths.values():
        if not isinstance(_at(module, path), torch.Tensor):
            raise Error(f"{problem}: it needs the weight '{'.'.join(path)}', which this {type(module).__name__} lacks")
    operator._align_weights()
    return operator
