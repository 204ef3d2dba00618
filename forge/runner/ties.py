"""Lets a candidate break ties its own way.

Where an output holds the indices of a top-k, sort or arg-max, the reference is run again with the candidate's indices
in their place, in each row where those pick the same values. Whatever depends on the indices then follows them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from analysis import Mode

_SELECTIONS = {"topk", "sort", "max", "min", "argmax", "argmin"}
_INDEX_TYPES = (torch.int16, torch.int32, torch.int64)


@dataclasses.dataclass
class _Selection:
    """One operator's results, as views with as many dimensions as their source."""

    source: torch.Tensor
    dim: int
    indices: torch.Tensor
    values: torch.Tensor | None
    ordered: bool

    def leading(self, count: int) -> torch.Tensor | None:
        """The first indices of each row, if there can be so many in all. A sort is often cut short."""
        length = self.indices.shape[self.dim]
        kept, rest = divmod(count * length, self.indices.numel())
        return self.indices.narrow(self.dim, 0, kept) if rest == 0 and 0 < kept <= length else None

    def adopt(self, claim: torch.Tensor) -> None:
        own = self.leading(claim.numel())
        if own is None:
            return
        claim = claim.reshape(own.shape).long()
        theirs = claim.clamp(0, self.source.shape[self.dim] - 1)
        picked = [self.source.gather(self.dim, indices) for indices in (own, theirs)]
        if not self.ordered:
            picked = [values.sort(self.dim).values for values in picked]
        valid = ((picked[0] == picked[1]) & (theirs == claim)).all(self.dim, keepdim=True)
        distinct = (theirs.sort(self.dim).values.diff(dim=self.dim) != 0).all(self.dim, keepdim=True)
        own.copy_(torch.where(valid & distinct, theirs, own))
        if self.values is not None:
            self.values.narrow(self.dim, 0, own.shape[self.dim]).copy_(self.source.gather(self.dim, own))


def _selection(func: Any, args: Any, kwargs: Any, result: Any) -> _Selection | None:
    name = func.overloadpacket.__name__
    if name not in _SELECTIONS or not (isinstance(result, tuple) or name.startswith("arg")):
        return None
    given = {argument.name: argument.default_value for argument in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    # A stable sort has only one right answer.
    if given.get("stable") or args[0].dim() == 0 or args[0].numel() == 0:
        return None
    values, indices = result if isinstance(result, tuple) else (None, result)
    if given["dim"] is None:
        return _Selection(args[0].reshape(-1), 0, indices.view(1), None, True)
    if indices.dim() < args[0].dim():
        indices = indices.unsqueeze(given["dim"])
        values = None if values is None else values.unsqueeze(given["dim"])
    return _Selection(args[0], given["dim"], indices, values, given.get("sorted", True)) if indices.numel() else None


class _Selections(Mode):
    def __init__(self, visit: Callable[[int, _Selection], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.visit = visit
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (selection := _selection(func, args, kwargs or {}, result)) is not None:
            self.visit(self.count, selection)
            self.count += 1
        return result


def find_origins(run: Callable[[], Any], outputs: Sequence[torch.Tensor]) -> dict[int, int]:
    """For each output that holds a selection's indices, that selection's number."""
    candidates = {i: output for i, output in enumerate(outputs) if output.dtype in _INDEX_TYPES}
    origins: dict[int, int] = {}

    def compare(number: int, selection: _Selection) -> None:
        for i, output in candidates.items():
            own = selection.leading(output.numel())
            if own is not None and torch.equal(own.flatten(), output.flatten().long()):
                origins[i] = number

    if candidates:
        with _Selections(compare):
            run()
    return origins


def follow(run: Callable[[], Any], claims: dict[int, torch.Tensor]) -> Any:
    """What the reference returns with these indices, by selection number, wherever they are as good as its own."""
    with _Selections(lambda number, selection: selection.adopt(claims[number]) if number in claims else None):
        return run()
