"""Compiles the sweep's kernels ahead of the timing, on every core.

Triton's need no GPU: each worker runs the peer's own launches on tensors that have no storage, and stops each launch
after its compilation. CuTe DSL's are exported.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher

from report.results import grouped

from .method import Shape
from .problem import Layer, Layers, Workload
from .registry import PEERS
from .schedule import PATIENCE_SECONDS, Contest
from .sweep import Effort, Variant

_compiled: set[str] = set()

Pair = tuple[Variant, Variant]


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


def _compile(peer: str, shape: Shape, format: str, pair: Pair, token_counts: Iterable[int]) -> set[str]:
    try:
        if hasattr(PEERS[peer].module(), "build"):
            PEERS[peer].module().build(shape, *pair)
        else:
            for tokens in token_counts:
                _pipeline(peer, shape, format, tokens).run(*pair, 0)
    except Exception as error:  # the timed run meets it again, and reports it
        print(f"{peer} did not compile {pair}: {error!r}", file=sys.stderr)
    return _compiled


def ask_gpu(field: str) -> str:
    """Through nvidia-smi, because a process that has touched CUDA cannot fork workers."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).splitlines()[0]


def _pairs(contests: Iterable[Contest], effort: Effort) -> dict[tuple[str, Shape, str, Pair], set[int]]:
    """Runs that between them launch every variant of the sweeps, each with its batch sizes."""
    found: dict[tuple[str, Shape, str, Pair], set[int]] = {}
    for peer, case in contests:
        for routing, tokens in case.batches():
            for firsts, seconds in effort.lineups(peer, case, routing, tokens):
                for index in range(max(len(firsts), len(seconds))):
                    pair = firsts[index % len(firsts)], seconds[index % len(seconds)]
                    found.setdefault((peer, case.shape, case.format, pair), set()).add(tokens)
    return found


def _compile_on_gpu(contests: list[Contest], effort: Effort) -> None:
    """For one layer of a peer that asks the GPU what to compile. A call of each size compiles its small kernels."""
    peer, case = contests[0]
    runs = [(tokens, pair) for (*_, pair), counts in _pairs(contests, effort).items() for tokens in counts]
    layers = Layers(case.shape, case.format, torch.device("cuda"))
    variants = dict.fromkeys(variant for _, pair in runs for variant in pair)
    PEERS[peer].pipeline_of(Workload(layers, 1, "uniform", least_calls=1)).compile(variants)
    for tokens, own in grouped(runs, lambda run: run[0]).items():
        pipeline = PEERS[peer].pipeline_of(Workload(layers, tokens, "uniform", least_calls=1))
        for _, pair in own:
            pipeline.run(*pair, 0)
    torch.cuda.synchronize()


def compile_sweeps(contests: list[Contest], effort: Effort, architecture: int) -> int:
    """Returns the number of Triton kernels. What fails here, the timed run meets again and reports."""
    swept = [(peer, case) for peer, case in contests if PEERS[peer].pipeline]
    triton.runtime.cache.triton_key()  # hashes the whole compiler: once, not once a worker
    fork = multiprocessing.get_context("fork")
    on_gpu = [one for one in swept if not PEERS[one[0]].compiles_without_gpu and torch.cuda.device_count()]
    by_layer = grouped(on_gpu, lambda one: (one[0], one[1].model, one[1].format)).values()
    processes = [fork.Process(target=_compile_on_gpu, args=(own, effort), daemon=True) for own in by_layer]
    for process in processes:
        process.start()

    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, fork, _compile_in_place_of_launching, (architecture,)) as pool:
        tasks = _pairs((one for one in swept if PEERS[one[0]].compiles_without_gpu), effort)
        futures = [pool.submit(_compile, *task, counts) for task, counts in tasks.items()]
        kernels = set().union(*(future.result() for future in futures if not future.exception()))
    deadline = time.monotonic() + PATIENCE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    return len(kernels)
