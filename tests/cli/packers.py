"""Each format's owner packs a matrix, and unpacks it again.

A packer takes weights [N,K] and gives the tensors to store, by the endings of their names, and the FP32 weights that
they stand for.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch
import transformers
from cases import UnavailableError
from command import ROOT
from transformers.integrations import finegrained_fp8

FOLDER = Path(os.environ.get("WD_PACKERS", ROOT / ".deps/packers"))


def _owner(name, bare_parents=0):
    """Imports a module. Its first packages may be left empty, where their own imports need far more than it does."""
    parts = name.split(".")
    if not (FOLDER / parts[0]).exists():
        raise UnavailableError(f"{parts[0]} is not in {FOLDER}; run `make packer-deps`")
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    for depth in range(1, bare_parents + 1):
        spec = importlib.machinery.ModuleSpec(".".join(parts[:depth]), None, is_package=True)
        spec.submodule_search_locations = [str(FOLDER.joinpath(*parts[:depth]))]
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def _linear(weights):
    linear = torch.nn.Linear(weights.shape[1], weights.shape[0], bias=False)
    linear.weight.data = weights.clone()
    return linear


def transformers_fp8(**fields):
    config = transformers.FineGrainedFP8Config(**fields)
    host = types.SimpleNamespace(quantization_config=config)

    def pack(weights):
        stored = finegrained_fp8.Fp8Quantize(host)._quantize_one("m.weight", weights)
        codes, scales = stored["m.weight"], stored["m.weight_scale_inv"]
        values = finegrained_fp8.Fp8Dequantize(host)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, values

    return pack, config.to_dict()


def _blocks(weights, arguments):
    """[scale rows, scale columns, the weights under one scale]"""
    rows, columns = weights.shape
    shapes = {"tensor": (rows, columns), "channel": (1, columns), "block": arguments.block_structure}
    height, width = shapes.get(arguments.strategy, (1, arguments.group_size))
    return weights.view(rows // height, height, columns // width, width).transpose(1, 2).flatten(2)


def compressed_tensors(preset, ignore=(), **changes):
    quantization = _owner("compressed_tensors.quantization")
    compressors = _owner("compressed_tensors.compressors")
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = quantization.QuantizationConfig(config_groups={"group_0": scheme})

    def compressed(weights):
        model = torch.nn.Sequential(_linear(weights))
        quantization.apply_quantization_config(model, recipe, show_progress=False)
        linear, global_scale = model[0], None
        if hasattr(linear, "weight_global_scale"):
            global_scale = quantization.utils.generate_gparam(weights.min(), weights.max())
            linear.weight_global_scale.data.copy_(global_scale)
        blocks = _blocks(weights, scheme.weights)
        scales, zeros = quantization.utils.calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), scheme.weights, global_scale
        )
        linear.weight_scale.data.copy_(scales.reshape(linear.weight_scale.shape))
        linear.weight_zero_point.data.copy_(zeros.reshape(linear.weight_zero_point.shape))
        compressors.compress_module(linear)
        return model

    def pack(weights):
        linear = compressed(weights)[0]
        stored = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        compressors.decompress_module(linear)
        return stored, linear.weight.data.float()

    written = compressors.ModelCompressor.from_pretrained_model(compressed(torch.ones(128, 128).bfloat16()))
    return pack, written.quantization_config.model_dump(mode="json") | {"ignore": list(ignore)}


def _modelopt_tensors():
    _owner("modelopt")
    _owner("modelopt.torch.quantization.backends.utils", bare_parents=4)
    return _owner("modelopt.torch.quantization.qtensor")


def modelopt(algorithm):
    tensors = _modelopt_tensors()

    def pack(weights):
        weights = weights.float()
        stored, options = {"input_scale": torch.tensor(0.25)}, {}
        if algorithm == "NVFP4":
            packed, scales, stored["weight_scale_2"] = tensors.NVFP4QTensor.quantize(weights, 16)
            options = {"double_scale": stored["weight_scale_2"], "block_sizes": {-1: 16}}
        elif algorithm == "FP8_PB_WO":
            options = {"block_sizes": {-1: 128, -2: 128}}
            packed, scales = tensors.FP8QTensor.quantize(weights, **options)
        elif algorithm == "MXFP8":
            packed, scales = tensors.MXFP8QTensor.quantize(weights)
        else:
            packed, scales = tensors.FP8QTensor.quantize(weights, axis=None if algorithm == "FP8" else 0)
        stored |= {"weight": packed._quantized_data, "weight_scale": scales.squeeze()}
        if algorithm == "FP8_PB_WO":
            stored["weight_scale"] = scales[:, None, :, None]
        return stored, packed.dequantize(scale=scales, **options)

    return pack, {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}


def mxfp4_codes(weights):
    """Codes [..., K/2] and scales [..., K/32] by ModelOpt. OpenAI's and DeepSeek's own quantisers need a GPU."""
    packed, scales = _modelopt_tensors().MXFP4QTensor.quantize(weights.float(), 32)
    return packed._quantized_data.view(*weights.shape[:-1], -1), scales.view(*weights.shape[:-1], -1)


def deepseek_v4_fp4(weights):
    codes, scales = mxfp4_codes(weights)
    stored = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
    return stored, finegrained_fp8.Fp8Dequantize(None)._dequantize_one(*stored.values(), torch.float32)


def _rounded_to_groups(weights, group, symmetric, bits=4):
    """Weights on a grid of integers, with their scales and zero points [N, K/group]."""
    groups, middle = weights.float().unflatten(1, (-1, group)), 2 ** (bits - 1)
    scales = (groups.abs().amax(-1) / (middle - 1)).half().float()
    zeros = (
        torch.full_like(scales, middle) if symmetric else torch.randint_like(scales, middle * 5 // 8, middle * 3 // 2)
    )
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 2 * middle - 1)
    return ((codes - zeros[..., None]) * scales[..., None]).flatten(1).half(), scales, zeros


def gptq(group, symmetric, bits=4, reordered=False):
    module = _owner(f"auto_gptq.nn_modules.qlinear.qlinear_cuda{'' if reordered else '_old'}", bare_parents=3)

    def pack(weights):
        rounded, scales, zeros = _rounded_to_groups(weights, group, symmetric, bits)
        order = torch.randperm(weights.shape[1]) if reordered else torch.arange(weights.shape[1])
        packed = module.QuantLinear(bits, group, weights.shape[1], weights.shape[0], bias=False)
        packed.pack(_linear(rounded[:, order]), scales, zeros, (order // group).int())
        stored = packed.state_dict()
        return stored, packed.float()(torch.eye(weights.shape[1])).T

    return pack, transformers.GPTQConfig(bits=bits, group_size=group, sym=symmetric, desc_act=reordered).to_dict()


def auto_round():
    config = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "group_size": 32}
    return gptq(32, symmetric=True)[0], config | {"sym": True, "data_type": "int"}


def quark(dtype, **settings):
    """Quark's names and config around other owners' bytes. Its INT4 is AWQ's with the codes in two's complement."""

    def pack(weights):
        if dtype == "fp8_e4m3":
            return modelopt("FP8_PER_CHANNEL_PER_TOKEN")[0](weights)
        if dtype == "fp4":
            stored, values = deepseek_v4_fp4(weights)
            return {
                "weight": stored["weight"].view(torch.uint8),
                "weight_scale": stored["scale"].view(torch.uint8),
            }, values
        stored, values = awq(settings["group_size"])[0](weights)
        codes, zeros = (stored[name] ^ (0x88888888 - 2**32) for name in ("qweight", "qzeros"))
        return {"weight": codes, "weight_scale": stored["scales"], "weight_zero_point": zeros}, values

    config = {"quant_method": "quark", "export": {"pack_method": "reorder"}, "exclude": ["lm_head"]}
    return pack, config | {"global_quant_config": {"weight": {"dtype": dtype, **settings}}}


def read_compressed_tensors(config, name, stored, shape):
    """The weights of the module `name`, as compressed-tensors unpacks them by a checkpoint's own config."""
    quantization, compressors = _owner("compressed_tensors.quantization"), _owner("compressed_tensors.compressors")
    model = owner = torch.nn.Module()
    *parents, leaf = name.split(".")
    for parent in parents:
        owner.add_module(parent, torch.nn.Module())
        owner = owner.get_submodule(parent)
    owner.add_module(leaf, linear := torch.nn.Linear(shape[1], shape[0], bias=False, dtype=torch.bfloat16))
    recipe = quantization.QuantizationConfig.model_validate(config)
    quantization.apply_quantization_config(model, recipe, show_progress=False)
    compressors.compress_module(linear)
    assert {key: tensor.shape for key, tensor in linear.state_dict().items()} == {
        key: tensor.shape for key, tensor in stored.items()
    }
    for key, tensor in stored.items():
        getattr(linear, key).data = tensor
    compressors.decompress_module(linear)
    return linear.weight.data


def awq(group):
    module = _owner("awq.modules.linear.gemm", bare_parents=3)

    def pack(weights):
        rounded, scales, zeros = _rounded_to_groups(weights, group, symmetric=False)
        packed = module.WQLinear_GEMM.from_linear(_linear(rounded), 4, group, scales=scales.T, zeros=zeros.T)
        values = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
        return packed.state_dict(), values.T

    return pack, transformers.AwqConfig(bits=4, group_size=group).to_dict()
