"""The vLLM plugin. vLLM calls `register` in each of its processes, through the entry point."""

import functools
import importlib.metadata
import logging
from typing import Any

# The plugin subclasses private classes, which change between releases.
SUPPORTED_RELEASE = "0.35.0"

logger = logging.getLogger("vllm.warpdecode")  # under vLLM's logger, to appear in its log


def _offer_before_triton(oracle: Any) -> None:
    stock = oracle.backend_to_kernel_cls
    if getattr(stock, "offers_warpdecode", False):
        return

    @functools.wraps(stock)
    def backend_to_kernel_cls(backend: Any) -> list[type]:
        if backend.name != "TRITON":
            return list(stock(backend))
        from .experts import WarpdecodeExperts

        return [WarpdecodeExperts, *stock(backend)]

    backend_to_kernel_cls.offers_warpdecode = True  # type: ignore[attr-defined]
    oracle.backend_to_kernel_cls = backend_to_kernel_cls


def register() -> None:
    release = importlib.metadata.version("vllm")
    if release.partition("+")[0] != SUPPORTED_RELEASE:
        logger.warning("warpdecode is off: it supports vLLM %s, and this is %s", SUPPORTED_RELEASE, release)
        return
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized

    _offer_before_triton(unquantized)
    _offer_before_triton(fp8)
