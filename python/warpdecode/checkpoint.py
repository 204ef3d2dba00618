"""Hugging Face checkpoints, read by the library. What each model family means is known there, and not here."""

import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import _structs, abi
from ._views import storage_dtype
from .modules import Block, Experts, Projection, Router
from .options import Activation, ExpertsOptions, RoutingRule

_ROUTER_TENSORS = ("router.weights", "router.logit_bias", "router.selection_bias")


class BlockRules(NamedTuple):
    """A layer as its config describes it. `routing` is None where the caller must bring the routing."""

    routing: RoutingRule | None
    experts: ExpertsOptions
    shared: ExpertsOptions | None
    averages_shared: bool = False  # the shared expert counts half


def _experts_options(struct: abi.Experts) -> ExpertsOptions:
    limit = struct.limit if 0 < struct.limit < math.inf else None
    activation = Activation(abi.Activation(struct.activation).name.lower(), struct.alpha or 1.0, struct.beta, limit)
    return ExpertsOptions(
        abi.format_names()[struct.format], struct.group_size, activation, bool(struct.weight_on_input)
    )


def _routing_rule(struct: abi.Router, top_k: int) -> RoutingRule:
    return RoutingRule(
        top_k=top_k,
        scoring=abi.Scoring(struct.scoring).name.lower(),
        renormalize=bool(struct.renormalize),
        scale=struct.scale or 1.0,
        num_groups=struct.num_groups or 1,
        kept_groups=struct.kept_groups or 1,
        group_score=abi.GroupScore(struct.group_score).name.lower(),
        logit_dtype=abi.DType(struct.logit_dtype or abi.DType.F32).name.lower(),
        jitter=struct.jitter,
    )


def _rules(struct: abi.Block, top_k: int) -> BlockRules:
    return BlockRules(
        _routing_rule(struct.router.contents, top_k) if struct.router else None,
        _experts_options(struct.experts.contents),
        _experts_options(struct.shared.contents) if struct.shared else None,
    )


class _Handle:
    """Owns what `opener(*arguments, &handle)` returns."""

    def __init__(self, opener: Any, free: Any, *arguments: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        opener(*arguments, ctypes.byref(self._as_parameter_))
        weakref.finalize(self, free, self._as_parameter_).atexit = False


def _tensors_of(layer: _Handle) -> dict[str, torch.Tensor]:
    """The loaded memory itself, which is freed with the last of these tensors."""
    tensors = {}
    for index in range(abi.lib.wd_layer_buffer_count(layer)):
        buffer = abi.Buffer()
        abi.lib.wd_layer_buffer(layer, index, buffer)
        memory: Any = (ctypes.c_uint8 * buffer.bytes).from_address(buffer.data)
        memory.owner = layer
        flat = torch.frombuffer(memory, dtype=storage_dtype(buffer.dtype))
        tensors[buffer.name.decode()] = flat.view(buffer.shape[: buffer.rank])
    return tensors


def _experts_of(tensors: dict[str, torch.Tensor], name: str, options: ExpertsOptions) -> Experts:
    planes = [tensors.get(f"{name}.{part}.{plane}") for part in ("gate", "up", "down") for plane in _structs.PLANES]
    return Experts.from_tensors([*planes, None], options)


class Checkpoint:
    """A checkpoint's folder, or only its config. Tensors are read a layer at a time, when asked for."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        config_json: str | None = None,
        files: Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        """`path` may also name a model in the Hub's local cache. `files` are the safetensors of `config_json`."""
        if path is not None and config_json is None and files is None:
            self._model = _Handle(abi.lib.wd_model_open, abi.lib.wd_model_free, os.fsencode(path))
        elif path is None and config_json is not None and files is not None:
            names = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))
            self._model = _Handle(
                abi.lib.wd_model_from_files, abi.lib.wd_model_free, config_json.encode(), names, len(names)
            )
        elif path is None and config_json is not None:
            self._model = _Handle(abi.lib.wd_model_from_config, abi.lib.wd_model_free, config_json.encode())
        else:
            raise abi.InvalidArgumentError("give either path or config_json")
        info = abi.ModelInfo()
        abi.lib.wd_model_describe(self._model, info)
        self.family: str = info.family.decode()
        by_layer = ctypes.c_int32 * info.num_moe_layers
        self.moe_layers: tuple[int, ...] = tuple(by_layer.from_address(info.moe_layers))
        self.top_k: int = info.top_k
        self._top_ks = dict(zip(self.moe_layers, by_layer.from_address(info.top_ks), strict=True))
        self._averages_shared = bool(info.averages_shared)

    def rules(self, layer: int) -> BlockRules:
        block = ctypes.POINTER(abi.Block)()
        abi.lib.wd_model_block(self._model, _layer_index(layer), block)
        return _rules(block.contents, self._top_ks[layer])._replace(averages_shared=self._averages_shared)

    def tensor_names(self, layer: int) -> list[str]:
        """The checkpoint's tensors that make up this layer's block."""
        names, count = ctypes.POINTER(ctypes.c_char_p)(), ctypes.c_size_t()
        abi.lib.wd_model_tensor_names(self._model, _layer_index(layer), names, count)
        return [os.fsdecode(name) for name in names[: count.value]]

    def experts_bytes(self, layer: int) -> int:
        """What this layer's routed experts will take once loaded."""
        found = ctypes.c_size_t()
        abi.lib.wd_model_experts_bytes(self._model, _layer_index(layer), found)
        return found.value

    def load_block(self, layer: int, device: torch.device | str = "cpu") -> Block:
        """One layer's MoE block, in the checkpoint's format, or widened to BF16 if no kernel takes that."""
        loaded = _Handle(abi.lib.wd_layer_load, abi.lib.wd_layer_free, self._model, _layer_index(layer))
        routing, routed, shared, _ = _rules(abi.lib.wd_layer_block(loaded).contents, self._top_ks[layer])
        tensors = {name: tensor.to(device) for name, tensor in _tensors_of(loaded).items()}
        router = None
        if routing is not None:
            weights, logit_bias, selection_bias = map(tensors.get, _ROUTER_TENSORS)
            router = Router(weights, logit_bias=logit_bias, selection_bias=selection_bias, **vars(routing))
        block = Block(
            router,
            _experts_of(tensors, "experts", routed),
            None if shared is None else _experts_of(tensors, "shared", shared),
            tensors.get("shared_gate"),
        )
        block.notices = tuple(abi.lib.wd_layer_notices(loaded).decode().splitlines())
        return block

    def load_matrix(self, prefix: str) -> torch.Tensor:
        """One linear layer's weight as BF16 [N,K], whatever format it is stored in."""
        loaded = _Handle(abi.lib.wd_matrix_load, abi.lib.wd_layer_free, self._model, os.fsencode(prefix))
        (matrix,) = _tensors_of(loaded).values()
        return matrix.view(matrix.shape[-2:])

    def load_projection(self, prefix: str) -> tuple[Projection, ExpertsOptions] | None:
        """The same weight as it is stored, and its format, if a kernel takes that."""
        format, group_size = ctypes.c_int32(), ctypes.c_int32()
        arguments = self._model, os.fsencode(prefix), format, group_size
        tensors = _tensors_of(_Handle(abi.lib.wd_matrix_load_stored, abi.lib.wd_layer_free, *arguments))
        if not tensors:
            return None
        projection = Projection.from_tensors([tensors.get(f"stored.{plane}") for plane in _structs.PLANES])
        return projection, ExpertsOptions(abi.format_names()[format.value], group_size.value)


def _layer_index(layer: int) -> int:
    if ctypes.c_int32(layer).value != layer:  # ctypes would wrap it round to another layer
        raise abi.InvalidArgumentError(f"layer {layer} does not exist")
    return layer


def load_block(path: str | os.PathLike[str], layer: int, device: torch.device | str = "cpu") -> Block:
    """Layer `layer`'s MoE block from the checkpoint in the folder `path`."""
    return Checkpoint(path).load_block(layer, device)
