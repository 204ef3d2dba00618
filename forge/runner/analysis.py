"""Learns about a reference by watching the operators that it runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_COPIES = {"_to_copy", "clone", "_unsafe_view"}
_GATHERS = {"index", "index_select", "gather", "embedding", "take", "masked_select"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_REDUCTIONS = {"sum", "mean", "var", "var_mean", "linalg_vector_norm"}
_DENSE = _COPIES | _PRODUCTS | _REDUCTIONS | {"cat", "stack", "_softmax", "_log_softmax", "native_layer_norm"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "sign", "sgn"}
_SELECTIONS = {"topk", "sort", "argsort", "argmax", "argmin", "bucketize", "searchsorted", "multinomial", "kthvalue"}
_STEPS = _COMPARISONS | _SELECTIONS | {"round", "floor", "ceil", "trunc", "remainder", "fmod", "floor_divide"}


@dataclasses.dataclass
class Work:
    """The fields of judge/bound.h, and what the tolerance and the baseline need."""

    bytes_read: int = 0
    flops: int = 0
    unavoidable_flops: int = 0
    operand_bytes: int = 4
    dense: bool = True
    continuous: bool = True
    reads_on_host: bool = False
    operators: int = 0


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saves the seconds of importing the compiler, which never sees these modes."""
        return False


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_step(name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
    """Whether a rounding error in the operands can make the result jump."""
    if not operands or not operands[0].is_floating_point() or operands[0].element_size() == 1:
        return False
    quantises = name == "_to_copy" and (results[0].element_size() == 1 or not results[0].is_floating_point())
    return quantises or name in _STEPS


class _Watcher(Mode):
    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.work = Work()
        self.elements_read = [0] * len(inputs)
        # A copy of an input stands for that input: only what is later taken from it counts as read.
        self.origins = {_storage(tensor): (index, tensor) for index, tensor in enumerate(inputs)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.rstrip("_")
        operands, results = _tensors(args), _tensors(result)
        self.work.operators += 1
        self.work.reads_on_host |= name in ("_local_scalar_dense", "nonzero")
        self.work.continuous &= not _is_step(name, operands, results)
        if func.is_view:
            self.work.dense &= sum(view.numel() for view in results) >= operands[0].numel() and len(results) == 1
            return result
        masks = name in _COMPARISONS or name in ("where", "masked_fill")
        self.work.dense &= name in _DENSE or (torch.Tag.pointwise in func.tags and not masks)
        self.count_reads(name, operands, results)
        if formula := flop_registry.get(func.overloadpacket):
            self.count_product(formula(*args, **(kwargs or {}), out_val=result), operands)
        elif name in _REDUCTIONS:
            self.work.unavoidable_flops = 0  # the sum of a product is a product of sums
        return result

    def count_reads(self, name: str, operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        for position, operand in enumerate(operands):
            if (origin := self.origins.get(_storage(operand))) is None:
                continue
            if name in _COPIES:
                self.origins[_storage(results[0])] = (origin[0], results[0])
            elif not name.endswith("_like") and not name.startswith("new_"):
                taken = results[0] if name in _GATHERS and position == 0 else operand
                self.elements_read[origin[0]] += taken.numel()

    def count_product(self, flops: int, operands: list[torch.Tensor]) -> None:
        # Regrouping a chain of products can avoid all but the smallest.
        self.work.unavoidable_flops = min(flops, self.work.unavoidable_flops) if self.work.flops else flops
        self.work.flops += flops
        self.work.operand_bytes = min(self.work.operand_bytes, operands[0].element_size())


def watch(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Work]:
    inputs = _tensors(arguments)
    with _Watcher(inputs) as watcher:
        result = function(*arguments)
    watcher.count_reads("return", _tensors(result), [])
    for tensor, read in zip(inputs, watcher.elements_read, strict=True):
        distinct = min(read, tensor.numel()) * tensor.element_size()
        watcher.work.bytes_read += min(distinct, tensor.untyped_storage().nbytes())
    return result, watcher.work


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.double() if value.dtype in _NARROW_FLOATS else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW_FLOATS else value


class _Widener(Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype and args[0].dtype == torch.float64:
            raise TypeError("the reference reads the bits of a float")
        return tree_map(_widen, func(*tree_map(_widen, args), **tree_map(_widen, kwargs or {})))


def run_in_float64(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """With every 16- and 32-bit float widened. Casts to 8 bits and fewer stay: they are part of the function."""
    widened = [_widen(value) for value in arguments]
    with _Widener():  # type: ignore[no-untyped-call, unused-ignore]
        return function(*widened)
