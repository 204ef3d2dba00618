"""Joins in transformers' own load: the library reads packed experts, and hands it other quantised layers widened."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import abi
from .._operands import device_obstacle
from .._structs import code_bits
from ..checkpoint import Checkpoint
from ..options import ExpertsOptions
from . import dense, packed, saving
from .experts import NAME
from .sites import Site, describe, sites_of

_PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
_CODE_NAMES = ("weight", "weight_packed", "qweight")
_CACHE_SCALES = ("k_scale", "v_scale")


class _Widened:
    """A quantised linear layer's weight, which like a safetensors slice is read only when transformers asks."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, sizes: dict[str, int]) -> None:
        self._checkpoint, self._prefix, self._sizes = checkpoint, prefix, sizes

    def get_dtype(self) -> str:
        return "BF16"

    def __getitem__(self, index: Any) -> Tensor:
        matrix = self._checkpoint.load_matrix(self._prefix)
        self._sizes[self._prefix] = matrix.nbytes
        return matrix[index]


class _Placeholder(nn.Module):
    """Stands in for a layer's experts while transformers loads, so that a device map leaves room for them."""

    room: Tensor

    def __init__(self, host: nn.Module, size: int) -> None:
        super().__init__()
        vars(self).update(host.named_parameters(recurse=False))  # on the meta device, for a model that initialises them
        self.register_buffer("room", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)


def _quantised_module(key: str, part: Any) -> str | None:
    """The module or fused parameter whose codes this tensor holds, if it does."""
    prefix, _, leaf = key.rpartition(".")
    if part.get_dtype() in _PLAIN_DTYPES:
        return None
    if leaf in _CODE_NAMES:
        return prefix
    return key.removesuffix("_blocks") if leaf.endswith(("_proj", "_blocks")) else None


@register_quantization_config(NAME)
class Load(QuantizationConfigMixin):
    """One call of `from_pretrained`. It goes to transformers as a quantization_config, to be told of the files."""

    def __init__(self, quantization: Any, target: ExpertsOptions | None) -> None:
        self.quant_method = NAME
        self.quantization, self.target = quantization, target
        self._files = contextlib.ExitStack()
        self.notes: list[str] = []
        self._slices: dict[str, Any] | None = None
        self._checkpoints: dict[int, Checkpoint] = {}
        self._waiting: list[tuple[Site, int, nn.Module]] = []
        self._widened_bytes: dict[str, int] = {}
        self._was_asked = False

    def __deepcopy__(self, _: Any) -> "Load":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}

    def _open(self, files: Sequence[str]) -> dict[str, Any]:
        slices = {}
        for name in files:
            try:
                file = self._files.enter_context(safe_open(name, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise abi.BadFileError(f"{name}: {error}") from error
            slices.update({key: file.get_slice(key) for key in file.keys()})  # noqa: SIM118
        return slices

    def _make_room(self, model: Any, site: Site, slices: dict[str, Any]) -> None:
        checkpoint, layer = self._checkpoints[id(site.config)], site.layer
        names = [] if layer is None else checkpoint.tensor_names(layer)
        if layer is None or not slices.keys() >= set(names):
            raise abi.UnsupportedError(f"{site.name} cannot be loaded: it is not the experts of one decoder layer")
        stacked = {name.rpartition(".")[0] for name in names if len(slices[name].get_shape()) > 2}
        routed = {name: slices[name] for name in names if ".experts." in name or name.rpartition(".")[0] in stacked}
        if self.target is None and not any(map(_quantised_module, routed, routed.values())):
            return
        host, room = model.get_submodule(site.name), checkpoint.experts_bytes(layer)
        if self.target is not None:  # one more bit a weight covers any format's scales
            room = sum(part.numel() for part in host.parameters()) * (code_bits(self.target) + 1) // 8
        model.set_submodule(site.name, _Placeholder(host, room))
        self._waiting.append((site, layer, host))
        for name in routed:
            del slices[name]

    def prepare(self, model: Any, files: Sequence[str] | None) -> None:
        """Before the device map is made. A checkpoint with nothing to pack or widen is left to transformers."""
        if not files or not files[0].endswith(".safetensors"):
            if self.quantization is not None:
                raise abi.UnsupportedError("quantised weights are read only from safetensors files")
            return
        slices, sites = self._open(files), sites_of(model)
        is_quantised = self.quantization is not None or any(map(_quantised_module, slices, slices.values()))
        if not is_quantised and self.target is None:
            return
        if getattr(model.config, "distributed_config", None) is not None:
            raise abi.UnsupportedError("packed experts cannot be sharded by distributed_config or tp_plan")
        configs = {id(site.config): site.config for site in sites} or {0: model.config}
        try:
            self._checkpoints = {key: describe(config, self.quantization, files) for key, config in configs.items()}
        except abi.UnsupportedError:
            if is_quantised:
                raise
            return  # `accelerate` may still quantise it, once it is loaded
        for site in sites:
            self._make_room(model, site, slices)
        self._slices = slices

    def _state_dict(self, slices: dict[str, Any]) -> dict[str, Any]:
        checkpoint = next(iter(self._checkpoints.values()))
        modules = {key: _quantised_module(key, part) for key, part in slices.items()}
        quantised = set(filter(None, modules.values()))
        state = {}
        for key, part in slices.items():
            prefix, _, leaf = key.rpartition(".")
            if module := modules[key]:
                name = f"{prefix}.weight" if module == prefix else module
                state[name] = _Widened(checkpoint, module, self._widened_bytes)
            elif (prefix not in quantised or leaf == "bias") and leaf not in _CACHE_SCALES:
                state[key] = part
        return state

    def loader(self, model_class: Any) -> Any:
        """A class whose `from_pretrained` makes a `model_class`, and gives it our state dict."""

        def load_weights(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **keywords: Any) -> Any:
            self._was_asked = True
            places = set(map(str, (load_config.device_map or {}).values()))
            if self._slices is not None and ("disk" in places or ("cpu" in places and len(places) > 1)):
                raise abi.UnsupportedError("the device map needs offloading, which packed experts do not support")
            state_dict = state_dict if self._slices is None else self._state_dict(self._slices)
            stock_config = dataclasses.replace(load_config, hf_quantizer=None)
            return model_class._load_pretrained_model(model, state_dict, checkpoint_files, stock_config, **keywords)

        members = {
            "__new__": lambda _, *arguments, **keywords: model_class(*arguments, **keywords),
            "__module__": model_class.__module__,
            "_load_pretrained_model": staticmethod(load_weights),
        }
        return type(model_class.__name__, (model_class,), members)

    def _load_experts(self, model: Any, site: Site, layer: int, host: Any) -> None:
        placeholder = model.get_submodule(site.name)
        device = placeholder.room.device
        if obstacle := device_obstacle(device.type):
            raise abi.UnsupportedError(f"{site.name} cannot be loaded: {obstacle}")
        placeholder.room = None
        block = self._checkpoints[id(site.config)].load_block(layer)
        self.notes += [notice for notice in block.notices if notice not in self.notes]
        experts = block.experts.to(device)
        if self.target is not None and not packed.is_stored_as(experts, self.target):
            experts = experts.quantized(self.target.format, self.target.group_size)
        if experts.options.weight_on_input:
            host.is_transposed = True  # Llama 4's module declares no layout
        is_plain = experts.options.format == "bf16" and host.down_proj.dtype == torch.bfloat16
        packed.pack(host, experts)
        if is_plain:
            packed.unpack(host, torch.bfloat16)
        model.set_submodule(site.name, host.train(placeholder.training))

    def finish(self, model: Any) -> None:
        """After the rest is on its devices, and before any adapter is loaded."""
        if self._slices is not None and not self._was_asked:
            raise abi.UnsupportedError(
                "this release of transformers loads weights in a way that warpdecode cannot join"
            )
        if self._widened_bytes:  # before the experts come, so that the peak of memory is the model's final size
            for name in dense.keep_as_stored(model, next(iter(self._checkpoints.values())), self._widened_bytes):
                del self._widened_bytes[name]
        if self._waiting:
            for waiting in logging.tqdm(self._waiting, desc="Loading experts"):
                self._load_experts(model, *waiting)
            model._weight_conversions = None  # those that the load used leave out the experts', which saving needs
        if sizes := self._widened_bytes.values():
            self.notes.append(f"{len(sizes)} quantised linear layers were widened to BF16: {sum(sizes) / 1e6:.1f} MB")
        saving.follow_packing(model)

    def close(self) -> None:
        """The loader's class outlives the call, and must not keep the model or its files."""
        self._waiting, self._slices, self._checkpoints = [], None, {}
        self._files.close()


@register_quantizer(NAME)
class _LoadQuantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        self.quantization_config.prepare(model, checkpoint_files)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        self.remove_quantization_config(model)
        del model.is_quantized
        self.quantization_config.finish(model)
        return model
