"""The cases in which `run` is compared with another implementation.

A case is a folder: checkpoint/, input.safetensors, expected.safetensors and case.json. For a machine with no network,
`python tests/cli/cases.py FOLDER` writes those that a GPU runs, and WD_CLI_CASES=FOLDER has the tests use them.
"""

import importlib
import shutil
import sys
from pathlib import Path

FAMILIES = [
    *["qwen2", "qwen3", "qwen3-next", "qwen3.5", "mixtral", "olmoe", "granite", "granite-shared", "granite-hybrid"],
    *["deepseek-v2", "deepseek-v2-lite", "deepseek-v3", "deepseek-v3.2", "kimi-k2", "glm-4.5", "glm-4-lite", "glm-5"],
    *["minimax-m2", "gpt-oss", "nemotron-h", "nemotron-latent", "llama4", "gemma4", "deepseek-v4", "deepseek-v4-hash"],
    *["glm-5.3", "glm-4.5v", "qwen4-exp", "qwen3-omni", "minimax-m3", "mistral4", "mimo-v2", "kimi-linear", "step-3.7"],
    *["lfm2", "lfm2-unbiased", "ernie-4.5", "hunyuan", "hunyuan-3", "cohere", "cohere-sigmoid", "phi"],
]

# The same blocks under other names or in other files. Only the loader can tell, so they run on the CPU alone.
LAYOUTS = [
    *["qwen3-sharded", "qwen3-fused", "mixtral-fused", "granite-fused", "nemotron-h-fused", "deepseek-v4-fused"],
    *["qwen3.5-multimodal", "qwen3-vl", "llama4-multimodal", "kimi-k2.5", "gemma4-multimodal"],
    *["minimax-m3-fused", "step-3.7-fused", "ernie-4.5-fused", "hunyuan-3-fused", "phi-fused", "qwen3-pruned"],
]

# name: the format that `inspect` must report
FORMATS = {
    "transformers-fp8-block": "fp8",
    "transformers-fp8-ue8m0": "fp8",
    "transformers-mxfp8": "mxfp8",
    "compressed-fp8-block": "fp8",
    "compressed-fp8-channel": "fp8-channel",
    "compressed-fp8-tensor": "fp8-tensor",
    "compressed-mxfp8": "mxfp8",
    "compressed-mxfp4": "mxfp4",
    "compressed-nvfp4": "nvfp4",
    "compressed-int4": "int4",
    "compressed-int4-zp": "int4-zp",
    "modelopt-fp8-tensor": "fp8-tensor",
    "modelopt-fp8-channel": "fp8-channel",
    "modelopt-mxfp8": "mxfp8",
    "modelopt-nvfp4": "nvfp4",
    "gptq-symmetric": "int4",
    "gptq-asymmetric": "int4-zp",
    "awq": "int4-zp",
    "gpt-oss-mxfp4": "mxfp4",
    "deepseek-v4-mxfp4": "mxfp4",
    "modelopt-fp8-block": "fp8",
    "auto-round": "int4",
    "quark-fp8": "fp8-channel",
    "quark-mxfp4": "mxfp4",
    "quark-int4": "int4-zp",
}

# name: what no kernel takes
WIDENED = {
    "compressed-int8": "8-bit integers",
    "compressed-int8-packed": "8-bit integers",
    "compressed-int3-zp": "3-bit integers",
    "compressed-int4-groups-of-16": "a scale for each 1 x 16",
    "transformers-fp8-block-64": "a scale for each 64 x 64",
    "gptq-int8": "8-bit integers",
    "gptq-int2": "2-bit integers",
    "gptq-act-order": "weights reordered by activation",
    "down-in-fp8": "nvfp4 beside fp8-channel",
    "one-expert-in-bf16": "nvfp4 beside bf16",
}

TRAINED = ["smollm2-trained", "granite-trained", "granite-trained-narrow"]
TOO_LARGE_TO_CARRY = ["granite-trained"]


class UnavailableError(Exception):
    """A download or a package that the case needs is not there."""


def make(name, folder):
    # Imported late: transformers is slow to import, and cases made beforehand do not need it.
    module = "format_cases" if name in FORMATS | WIDENED else "trained_cases" if name in TRAINED else "family_cases"
    try:
        folder.mkdir(parents=True)
        importlib.import_module(module).make(name, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    sys.path += [str(root / "python"), str(root / "tests/python")]
    for each in [*FAMILIES, *FORMATS, *TRAINED]:
        if each not in TOO_LARGE_TO_CARRY and not (Path(sys.argv[1]) / each).exists():
            make(each, Path(sys.argv[1]) / each)
