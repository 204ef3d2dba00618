"""Calls into the library on a tensor's device, on torch's current stream."""

from collections.abc import Callable
from typing import Any

import torch

from . import abi
from .options import is_batch_invariant


def call(
    function: Callable[..., Any], on: torch.device, *arguments: Any, kernel: str = "auto", workspace_bytes: int = 0
) -> None:
    """Calls `function(context, *arguments)`."""
    # torch's allocator orders reuse by stream and gives each CUDA graph its own pool. A cached buffer would not.
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=on)
    context = abi.Context(
        kernel=abi.Kernel[kernel.upper()], workspace=workspace.data_ptr(), workspace_bytes=workspace_bytes
    )
    context.batch_invariant = is_batch_invariant()
    if on.type == "cpu":
        context.threads = torch.get_num_threads()
        function(context, *arguments)
        return
    context.device = abi.Device.CUDA
    context.stream = torch.cuda.current_stream(on.index).cuda_stream  # torch is slow to parse a device
    context.overlap_launch = 1
    with torch.cuda.device(on.index):
        function(context, *arguments)
