"""Hands output elements to the judge, which compares them."""

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.contiguous().view(-1)
    # A tensor of one element is contiguous with any stride.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, and in a type that torch can index and subtract."""
    if "float4" in str(tensor.dtype):
        packed = raw_bytes(tensor).long()
        table = torch.tensor(_E2M1 + tuple(-value for value in _E2M1), device=tensor.device)
        return table[torch.stack([packed & 15, packed >> 4], -1).view(-1)]
    if tensor.dtype == torch.bool:
        return raw_bytes(tensor)
    flat = tensor.reshape(-1)
    return flat.float() if flat.is_floating_point() and flat.element_size() == 1 else flat


def _worst(got: torch.Tensor, want: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    """Where the absolute error and the scaled error are largest. A NaN counts as the largest."""
    error = got.to(torch.float32, copy=True).sub_(want).abs_().masked_fill_(got == want, 0)
    largest = error.argmax()
    scale = want[drawn].float().nan_to_num(0, 0, 0).abs().mean() + torch.finfo(torch.float32).tiny
    return torch.stack([largest, error.div_(want.float().abs().add_(scale)).argmax()])


def sample(got: torch.Tensor, want: torch.Tensor, limit: int) -> bytes:
    """Rows of float64 (position, got, want): all of them, or `limit` at random and then the two worst."""
    got, want = numbers(got), numbers(want)
    if got.numel() <= limit:
        positions = torch.arange(got.numel(), device=got.device)
    else:
        drawn = torch.randint(got.numel(), (limit,), device=got.device)
        positions = torch.cat([drawn, _worst(got, want, drawn)])
    got, want = got[positions], want[positions]
    rows = torch.stack([positions.double(), got.double(), want.double()], 1)
    if got.dtype == want.dtype == torch.int64:  # integers that differ must not round to the same double
        rows[:, 1] *= torch.where((got != want) & (rows[:, 1] == rows[:, 2]), 2, 1)
    return rows.cpu().numpy().tobytes()
