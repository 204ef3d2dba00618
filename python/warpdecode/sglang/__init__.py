"""The SGLang plugin. SGLang calls `register` in each of its processes, through the entry point."""

import logging
import os
from typing import Any

from .. import abi
from .._reviews import Reviews
from .._unfit import UnfitError, require

logger = logging.getLogger(__name__)
reviews = Reviews(__package__, "SGLang")


def _is_on() -> bool:
    text = os.environ.get("WARPDECODE_SGLANG") or "1"
    if text not in ("0", "1"):
        raise abi.InvalidArgumentError(f"WARPDECODE_SGLANG is {text!r}; it must be 0 or 1")
    return text == "1"


def _after_loading(_result: None, runner: Any, *_arguments: Any, **_keywords: Any) -> None:
    try:
        require(_is_on(), "WARPDECODE_SGLANG is 0")
        from .model import take_blocks

        logger.info("warpdecode %s", take_blocks(runner.model, runner.server_args))
    except (UnfitError, ImportError, AttributeError) as error:
        logger.info("warpdecode leaves MoE blocks to SGLang (%s)", reviews.reason_of(error))


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # By then the weights have their final layout, and no CUDA graph has been captured.
    target = "sglang.srt.model_executor.model_runner.ModelRunner.initialize"
    HookRegistry.register(target, _after_loading, HookType.AFTER)
