"""Compiles the sweep's kernels ahead of the timing, on every core.

Triton's need no GPU: each worker runs the peer's own launches on tensors that have no storage, and stops each launch
after its compilation.
"""

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from .cases import Case
from .problem import Layer, Layers, Shape, Workload
from .registry import PEERS
from .sweep import EarlierSweeps, Variant

_compiled: set[str] = set()


class _OnGpu(torch.Tensor):
    """vLLM's launcher asks where the weights are."""

    device = torch.device("cuda")


def _compile_in_place_of_launching(architecture: int) -> None:
    torch.set_num_threads(1)
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    # An H100's. They steer triton_kernels' defaults, so on another card some kernels are compiled later instead.
    card = SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=232448)
    vars(torch.cuda).update(
        get_device_properties=lambda _: card, get_device_capability=lambda: divmod(architecture, 10)
    )
    run = triton.JITFunction.run

    def compile_only(*arguments: Any, **keywords: Any) -> None:
        kernel = run(*arguments, **{**keywords, "warmup": True})
        if kernel.hash not in _compiled:
            _compiled.add(kernel.hash)
            # The C stub that launches it is cached too, but cannot be built without the GPU's driver.
            with contextlib.suppress(AssertionError, OSError, ImportError, subprocess.CalledProcessError):
                CudaLauncher(kernel.src, kernel.metadata)

    triton.JITFunction.run = compile_only


@functools.cache
def _pipeline(peer: str, shape: Shape, format: str, tokens: int) -> Any:
    layers = Layers(shape, format, torch.device("meta"))
    if format == "fp8":
        projections = vars(layers.copies[0]).values()
        on_gpu = (dataclasses.replace(each, weights=each.weights.as_subclass(_OnGpu)) for each in projections)
        layers.copies = [Layer(*on_gpu)]
    return PEERS[peer].pipeline_of(Workload(layers, tokens, "uniform", least_calls=1))


def _compile(peer: str, shape: Shape, format: str, variant: Variant, token_counts: list[int]) -> set[str]:
    try:
        for tokens in token_counts:
            _pipeline(peer, shape, format, tokens).run(variant, variant, 0)
    except Exception as error:  # the timed run meets it again, and reports it
        print(f"{peer} did not compile {variant}: {error!r}", file=sys.stderr)
    return _compiled


def gpu_architecture() -> int:
    """Asks nvidia-smi, because a process that has touched CUDA cannot fork workers."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return int(subprocess.check_output(query, text=True).split()[0].replace(".", ""))


def _contenders(peer: str, case: Case, earlier: EarlierSweeps) -> Iterator[tuple[Variant, int]]:
    """Each variant that the sweep will run, with its batch size."""
    for routing, tokens in itertools.product(case.routings, case.tokens):
        variants = PEERS[peer].module().variants(case.shape, case.format, tokens)
        for variant in dict.fromkeys(itertools.chain(*earlier.lineup(peer, case, routing, tokens, variants))):
            yield variant, tokens


def compile_on_gpu(peer: str, case: Case, earlier: EarlierSweeps) -> None:
    """For a peer that asks the GPU what to compile. One call of each kind then compiles its small kernels."""
    variants = list(dict.fromkeys(variant for variant, _ in _contenders(peer, case, earlier)))
    try:
        layers = Layers(case.shape, case.format, torch.device("cuda"))
        pipeline = PEERS[peer].pipeline_of(Workload(layers, 1, "uniform", least_calls=1))
        pipeline.compile(variants)
        for variant in variants:
            pipeline.run(variant, variant, 0)
    except Exception as error:  # the timed run meets it again, and reports it
        print(f"{peer} did not compile for {case.model}: {error!r}", file=sys.stderr)


def compile_triton(contests: Iterable[tuple[str, Case]], earlier: EarlierSweeps, architecture: int) -> int:
    """Returns the number of kernels."""
    tasks: dict[tuple[str, Shape, str, Variant], list[int]] = {}
    for peer, case in contests:
        for variant, tokens in _contenders(peer, case, earlier):
            tasks.setdefault((peer, case.shape, case.format, variant), []).append(tokens)
    triton.runtime.cache.triton_key()  # hashes the whole compiler: once, not once a worker
    workers, fork = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _compile_in_place_of_launching, (architecture,)) as pool:
        futures = [pool.submit(_compile, *task, counts) for task, counts in tasks.items()]
        return len(set().union(*(future.result() for future in futures)))
