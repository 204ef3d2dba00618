"""Full-size transformers models with random weights, and what a step of one has to read."""

import statistics
from typing import Any

import torch
import transformers
from torch import Tensor

import warpdecode

STOCK = "stock"

_QWEN3 = {"model_type": "qwen3_moe", "norm_topk_prob": True, "max_position_embeddings": 40960}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {
        **_QWEN3,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "tiny": {
        **_QWEN3,
        "vocab_size": 128,
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
    },
}


@torch.no_grad()
def random_model(name: str, device: str, **overrides: int) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[name] | overrides)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for key, weights in model.named_parameters():
        # With embeddings as small as the rest, every sequence drifts to the same state and picks the same experts.
        spread = 1 if "embed_tokens" in key else config.initializer_range
        weights.fill_(1) if key.endswith("norm.weight") else weights.normal_(std=spread)
    # The end of text is looked for after every token, as with a real model, but never comes.
    model.lm_head.weight[0] = 0
    model.generation_config = transformers.GenerationConfig(eos_token_id=0, pad_token_id=0)
    return model.eval()


def accelerate(model: Any, format: str) -> None:
    """FP8 is laid out as in Qwen's own release: attention too, but not the head."""
    report = warpdecode.accelerate(model, None if format == "bf16" else format, dense_format={"fp8": "fp8"}.get(format))
    if format == "fp8":
        model.lm_head.unpack()
    is_whole = report.step is not None and report.step.kind == "whole"
    if not is_whole or any((entry.replaced, entry.format) != ("block", format) for entry in report.entries):
        raise RuntimeError(str(report))


def _expert_inputs(model: Any, output: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each layer's x, ids and routing weights in the step that follows what generate() returned."""
    seen: list[Any] = []
    layers = model.model.layers
    hooks = [layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)) for layer in layers]
    torch.cuda.empty_cache()  # long prompts leave the allocator's free memory in pieces
    model(output.sequences[:, -1:], past_key_values=output.past_key_values)
    for hook in hooks:
        hook.remove()
    return seen


def _bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def step_reads(model: Any, output: Any, new_tokens: int) -> dict[str, float]:
    """The mean number of experts that a layer reads, and the bytes of a step halfway through the new tokens."""
    layers, config = model.model.layers, model.config
    halfway = output.sequences.shape[1] - new_tokens // 2
    keys = [layer.keys for layer in output.past_key_values.layers]
    cached = sum(2 * held[:, :, :halfway].numel() * held.itemsize for held in keys)
    distinct = statistics.mean(len(ids.unique()) for _, ids, _ in _expert_inputs(model, output))
    experts = sum(_bytes(layer.mlp.experts) for layer in layers)
    others = _bytes(model) - experts - _bytes(model.model.embed_tokens)
    return {"distinct_experts": distinct, "bytes": others + cached + experts * distinct / config.num_local_experts}


def layer_errors(model: Any, tokens: int = 32) -> dict[str, float]:
    """The first layer's BF16 experts against their own code in FP32, with the same routing and unit-normal inputs."""
    block = model.model.layers[0].mlp
    x = torch.randn(tokens, model.config.hidden_size, device=model.device).bfloat16()
    _, weights, ids = (block.gate if hasattr(block, "gate") else block.router)(x)
    config = type(model.config).from_dict(model.config.to_dict())
    config._experts_implementation = "eager"
    with torch.device("meta"):
        reference = type(block.experts)(config)
    reference.load_state_dict({key: held.float() for key, held in block.experts.state_dict().items()}, assign=True)
    expected, found = reference(x.float(), ids, weights.float()), block.experts(x, ids, weights).float()
    return {
        "largest_error": (found - expected).abs().max().item(),
        "largest_value": expected.abs().max().item(),
        "least_cosine": torch.cosine_similarity(found.double(), expected.double()).min().item(),
    }
