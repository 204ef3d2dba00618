"""`save_pretrained` for a model with packed experts, through the hooks that transformers gives a quantiser."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import abi
from ..options import PACKED_BF16
from . import dense, layouts
from .experts import NAME
from .packed import PackedExperts
from .sites import Site, sites_of

_LOSSLESS = ("bf16", PACKED_BF16)


def _expert_tensors(site: Site, experts: PackedExperts, by_number: bool) -> Iterator[tuple[str, Tensor]]:
    """Each expert's own, by the names that its family's checkpoints have."""
    prefix = site.name.replace(".mlp.", ".moe.") if site.config.model_type == "step3p5" else site.name
    names = ("w1", "w3", "w2") if by_number else ("gate_proj", "up_proj", "down_proj")
    for name, projection in zip(names, (experts.gate, experts.up, experts.down), strict=True):
        stacked = {} if projection is None else layouts.compressed_tensors(projection, experts.packing.format)
        for ending, tensors in stacked.items():
            for index, tensor in enumerate(tensors):
                yield f"{prefix}.{index}.{name}.{ending}", tensor.to("cpu", copy=True)


def _is_gpt_oss_mxfp4(site: Site, experts: Any) -> bool:
    if site.config.model_type != "gpt_oss" or not isinstance(experts, PackedExperts):
        return False
    whole_blocks = all(projection.weights.shape[2] % 16 == 0 for projection in (experts.up, experts.down))
    return experts.packing.format == "mxfp4" and whole_blocks


def _stored(model: Any) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors to save, with the experts' on the CPU, and the quantization_config."""
    sites = [(site, model.get_submodule(site.name)) for site in sites_of(model)]
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts) and all(module is not experts for _, experts in sites):
            raise abi.UnsupportedError(f"{name} cannot be saved: it is packed, and inside another module")
    held = [(site, experts) for site, experts in sites if isinstance(experts, PackedExperts)]
    prefixes = tuple(f"{site.name}." for site, _ in held)
    tensors = {name: tensor for name, tensor in dense.tensors_to_save(model).items() if not name.startswith(prefixes)}
    by_number = any(
        ".w2." in pattern for each in get_model_conversion_mapping(model) for pattern in each.source_patterns
    )
    as_gpt_oss = bool(sites) and all(_is_gpt_oss_mxfp4(*pair) for pair in sites)
    layers = defaultdict(list)
    for site, experts in held:
        if as_gpt_oss or experts.packing.format in _LOSSLESS:
            fused = layouts.gpt_oss(experts) if as_gpt_oss else experts.host_tensors()
            tensors.update({f"{site.name}.{name}": tensor.cpu() for name, tensor in fused.items()})
        else:
            tensors.update(_expert_tensors(site, experts, by_number))
            layers[experts.packing.format, experts.packing.group_size].append(site.layer)
    if not layers:
        return tensors, layouts.GPT_OSS_CONFIG if as_gpt_oss else None
    listed = {packing: None if len(some) == len(sites) else some for packing, some in layers.items()}
    return tensors, layouts.compressed_tensors_config(listed)


def _set_quantization_config(config: Any, value: dict[str, Any] | None) -> None:
    config.__dict__.pop("quantization_config", None)
    if value is not None:
        config.quantization_config = value


class _Saver(HfQuantizer):
    is_compileable = True
    is_trainable = False

    def __init__(self, previous: HfQuantizer | None) -> None:
        super().__init__(QuantizationConfigMixin(quant_method=NAME))
        self.previous = previous

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        if self.previous is not None:
            raise abi.UnsupportedError(
                "this model cannot be saved: transformers quantised its other layers, in a format of their own; "
                "load it with warpdecode.from_pretrained(name, format=...)"
            )
        tensors, config = _stored(model)
        _set_quantization_config(model.config, config)
        return tensors, {}


def _load_adapter_weights(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT only warns of a target that it does not find, and would go on without that part of the adapter."""
    for name, config in getattr(model, "peft_config", {}).items():
        for target in getattr(config, "target_parameters", None) or ():
            if target.rpartition(".")[2] in ("gate_up_proj", "up_proj", "down_proj"):
                raise abi.UnsupportedError(
                    f"the adapter '{name}' changes {target}, but the experts are packed; merge it before they are"
                )
    return type(model)._load_pretrained_model(model, *arguments, **keywords)


def follow_packing(model: Any) -> None:
    """Tells the model, and each model inside it, whether it holds packed experts now."""
    for each in model.modules():
        if not isinstance(each, PreTrainedModel):
            continue
        quantizer = getattr(each, "hf_quantizer", None)
        holds_packed = any(isinstance(module, PackedExperts) for module in each.modules())
        if holds_packed and not isinstance(quantizer, _Saver):
            each.hf_quantizer, each._load_pretrained_model = _Saver(quantizer), _load_adapter_weights
        elif not holds_packed and isinstance(quantizer, _Saver):
            del each._load_pretrained_model
            each.hf_quantizer = quantizer.previous
            if quantizer.previous is None:
                del each.hf_quantizer
                _set_quantization_config(each.config, None)
