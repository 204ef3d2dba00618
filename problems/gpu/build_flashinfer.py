"""Builds the two FlashInfer modules that the paged baselines call. Run it once, with the judge's Python.

FlashInfer would compile them on first use, for minutes, and the judge's sandbox keeps nothing between runs. This puts
them in the package's own folder of prebuilt modules, where it looks first.
"""

import os
import shutil
import sys
from importlib import metadata

import torch

VERSION = "0.7.8"  # the generators below are not a stable interface


def main() -> None:
    installed = next((package.version for package in metadata.distributions(name="flashinfer-python")), None)
    if installed != VERSION:
        sys.exit(f"{sys.executable} needs flashinfer-python {VERSION}, and has {installed or 'none'}")
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")  # read on import; with it, no GPU is needed
    from flashinfer.jit.attention import modules

    # The types of q, the cache, the output and the indices; both head sizes; no RoPE, window, cap or FP16 sums.
    options = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32, 128, 128, 0, False, False, False)
    long_prefill = modules.gen_batch_prefill_module("fa3", *options)
    short_prefill_and_decode = modules._gen_batch_prefill_primary_module("fa2", *options)
    for module in (long_prefill, short_prefill_and_decode):
        if module.is_aot:
            continue
        module.build(need_lock=True)
        module.aot_path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an interrupted copy is never taken for a module.
        partial = module.aot_path.with_suffix(".part")
        shutil.copy(module.jit_library_path, partial)
        partial.replace(module.aot_path)


if __name__ == "__main__":
    main()
