"""Trained weights, on the activations that real text gives them."""

import json
import os
from pathlib import Path

import huggingface_hub
import torch
import transformers
from cases import UnavailableError
from safetensors.torch import save_file

from reference import Block, decoder_layer, write_block_case, write_case

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 11
TEXT = (
    "A mixture of experts sends each token to a few small networks. When a model writes one token at a time, reading "
    "their weights takes far longer than the arithmetic, so the speed of memory sets the speed of the model."
)
PIECES = 12
NARROW = 16


def _download(name):
    errors = []
    for offline in (True, False):
        try:
            folder = huggingface_hub.snapshot_download(
                name, allow_patterns=["*.json", "model*.safetensors", "merges.txt"], local_files_only=offline
            )
        except Exception as error:  # the Hub's client raises many kinds
            errors.append(error)
        else:
            if any(Path(folder).glob("*.safetensors")):
                return Path(folder)
    raise UnavailableError(f"{name} could not be downloaded: {errors}")


def _model_and_input(snapshot, module_of):
    """The model up to LAYER, and what `module_of(layer)` is given when it reads TEXT."""
    model = transformers.AutoModel.from_pretrained(snapshot, dtype=torch.bfloat16, experts_implementation="eager")
    del model.layers[LAYER + 1 :]
    model.float()  # many CPUs are slow in BF16
    seen = []
    hook = module_of(model.layers[LAYER]).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(**transformers.AutoTokenizer.from_pretrained(snapshot)(TEXT, return_tensors="pt"), use_cache=False)
    hook.remove()
    return model, seen[0][0].bfloat16()


def _write_checkpoint(folder, config, tensors):
    (folder / "checkpoint").mkdir()
    (folder / "checkpoint/config.json").write_text(json.dumps(config))
    named = {f"model.layers.{LAYER}.{name}": value.bfloat16().contiguous() for name, value in tensors.items()}
    save_file(named, folder / "checkpoint/model.safetensors")


def _smollm2(folder):
    """A gated MLP is the sum of its neurons, so experts cut from them, all chosen with weight 1, give the MLP."""
    model, states = _model_and_input(_download(SMOLLM2), lambda layer: layer.mlp)
    mlp = model.layers[LAYER].mlp
    tensors = {"mlp.gate.weight": torch.zeros(PIECES, states.shape[1])}
    for name, neuron_axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
        for expert, piece in enumerate(getattr(mlp, name).weight.chunk(PIECES, neuron_axis)):
            tensors[f"mlp.experts.{expert}.{name}.weight"] = piece
    config = transformers.Qwen3MoeConfig(
        hidden_size=states.shape[1],
        moe_intermediate_size=mlp.intermediate_size // PIECES,
        num_experts=PIECES,
        num_experts_per_tok=PIECES,
    )
    _write_checkpoint(folder, config.to_dict(), tensors)
    routing = {"topk_ids": torch.arange(PIECES).repeat(len(states), 1), "topk_weights": torch.ones(len(states), PIECES)}
    expected = {"output": mlp(states.float()), "near_ties": torch.zeros(len(states), dtype=torch.bool)}
    write_case(folder, LAYER, {"hidden_states": states} | routing, expected | routing)


def _keep_first_neurons(folder, model):
    block = Block(decoder_layer(model, LAYER))
    experts = block.module.experts
    experts.gate_up_proj.data = experts.gate_up_proj.unflatten(1, (2, -1))[:, :, :NARROW].flatten(1, 2)
    experts.down_proj.data = experts.down_proj[:, :, :NARROW]
    tensors = {"input_linear": experts.gate_up_proj, "output_linear": experts.down_proj}
    tensors["router.layer"] = block.router.weight
    named = {f"block_sparse_moe.{name}.weight": value for name, value in tensors.items()}
    _write_checkpoint(folder, model.config.to_dict() | {"intermediate_size": NARROW}, named)


def _granite(folder, narrow):
    if not os.environ.get("WD_TEST_GRANITE"):
        raise UnavailableError("a 2.7 GB download: run `make test-granite`")
    snapshot = _download(GRANITE)
    model, states = _model_and_input(snapshot, lambda layer: layer.block_sparse_moe)
    if narrow:
        _keep_first_neurons(folder, model)
    else:
        (folder / "checkpoint").symlink_to(snapshot)
    write_block_case(folder, model, LAYER, states)


@torch.no_grad()
def make(name, folder):
    if name == "smollm2-trained":
        _smollm2(folder)
    else:
        _granite(folder, narrow=name.endswith("-narrow"))
