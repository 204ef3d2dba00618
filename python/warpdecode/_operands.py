"""Views of the weights that host engines keep, in the form that the operators take."""

from typing import NamedTuple

import torch

from . import abi

MaybeTensor = torch.Tensor | None


class Operands(NamedTuple):
    tensors: list[MaybeTensor]
    options: str


class Matrices(NamedTuple):
    """Weights [E,N,K], their scales [E,*,*] and their bias [E,N]."""

    weights: MaybeTensor
    scales: MaybeTensor = None
    bias: MaybeTensor = None


def split_gate_up(fused: Matrices, interleaved: bool) -> tuple[Matrices, Matrices]:
    def half(tensor: MaybeTensor, index: int) -> MaybeTensor:
        if tensor is None:
            return None
        rows = tensor.shape[1] // 2
        return tensor[:, index::2] if interleaved else tensor[:, index * rows : (index + 1) * rows]

    return Matrices(*[half(tensor, 0) for tensor in fused]), Matrices(*[half(tensor, 1) for tensor in fused])


def flatten(gate: Matrices, up: Matrices, down: Matrices, expert_map: MaybeTensor = None) -> list[MaybeTensor]:
    planes = [plane for part in (gate, up, down) for plane in (part.weights, part.scales, None, None, part.bias)]
    return [*planes, expert_map]


def size_obstacle(experts: int, hidden: int, intermediate: int) -> str | None:
    """Why the library cannot take these sizes, if it cannot."""
    if experts > abi.MAX_EXPERTS:
        return f"there are {experts} experts, and the limit is {abi.MAX_EXPERTS}"
    if hidden % 8 or intermediate % 8:
        return f"the sizes {hidden} and {intermediate} are not both multiples of 8"
    return None


def device_obstacle(device_type: str) -> str | None:
    if device_type == "cuda":
        try:
            abi.lib.wd_check_cuda()
        except abi.Error as error:
            return str(error)
    return None if device_type in ("cpu", "cuda") else f"the weights are on the device '{device_type}'"
