"""One decode step of a transformers Qwen3-MoE model with random weights, ready to compile and capture.

A decoder layer is compiled as two halves, cut where the MoE block's input is formed. All layers and all back ends share
the compiled attention, so a run compiles few graphs, and the attention can be timed alone.
"""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import warpdecode

STOCK_BACKENDS = ("grouped_mm", "batched_mm")
HOOK = "hook"  # experts_implementation="warpdecode"; every other back end is accelerate(model) in that format

CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {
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
    "tiny": {
        "vocab_size": 128,
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
}


def random_model(name: str, device: str, **overrides: int) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**(CONFIGS[name] | overrides), norm_topk_prob=True)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With the default, tiny embeddings, every sequence drifts to the same state and picks the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    for layer in model.model.layers:
        layer.self_attn.layer_idx = 0  # each layer is handed its own cache, and so needs no graph of its own
    return model.eval().requires_grad_(False)


def with_backend(model: Any, backend: str) -> Any:
    """A copy of the model's modules that shares its weights."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    use_backend(twin, backend)
    return twin


def use_backend(model: Any, backend: str) -> None:
    if backend in (*STOCK_BACKENDS, HOOK):
        model.set_experts_implementation("warpdecode" if backend == HOOK else backend)
        return
    report = warpdecode.accelerate(model, None if backend == "bf16" else backend)
    if any((entry.replaced, entry.format) != ("block", backend) for entry in report.entries):
        raise RuntimeError(str(report))


class LayerCache:
    """What transformers' static cache does for one layer, already full and always writing its last position."""

    def __init__(self, config: Any, batch: int, context: int, device: torch.device) -> None:
        shape = (batch, config.num_key_value_heads, context, config.head_dim)
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(2))
        self.position = torch.tensor([context - 1], device=device)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(2, self.position, values)


def attention_half(layer: Any, x: Tensor, rotation: Any, mask: Tensor, cache: LayerCache) -> Any:
    return layer.self_attn(layer.input_layernorm(x), rotation, mask, past_key_values=cache)[0]


def moe_half(layer: Any, x: Tensor, attended: Tensor) -> Any:
    x = x + attended
    return x + layer.mlp(layer.post_attention_layernorm(x))


def without_moe_half(layer: Any, x: Tensor, attended: Tensor) -> Any:
    """The same norm and additions, with the block left out."""
    x = x + attended
    return x + layer.post_attention_layernorm(x)


def compiled(function: Any) -> Callable[..., Any]:
    """Compiles a copy of the function, which shares no guards and no recompilation limit with other copies."""
    twin = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    return torch.compile(twin, fullgraph=True, dynamic=False)


class Decoder:
    """A batch of sequences at the end of a full cache."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        device = model.device
        torch.manual_seed(1)
        self.first_tokens = torch.randint(model.config.vocab_size, (batch, 1), device=device)
        self.tokens = self.first_tokens.clone()
        self.positions = torch.full((batch, 1), context - 1, device=device)
        self.mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=device)
        self.caches = [LayerCache(model.config, batch, context, device) for _ in model.model.layers]

    def step(self, model: Any, attention: Callable[..., Any], moe: Callable[..., Any]) -> Tensor:
        """From the last tokens to the next, greedily. Returns the logits."""
        body = model.model
        x = body.embed_tokens(self.tokens)
        rotation = body.rotary_emb(x, self.positions)
        for layer, cache in zip(body.layers, self.caches, strict=True):
            x = moe(layer, x, attention(layer, x, rotation, self.mask, cache))
        logits: Tensor = model.lm_head(body.norm(x))
        self.tokens.copy_(logits.argmax(-1))
        return logits
