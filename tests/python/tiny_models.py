"""A tiny random transformers model of each family, and a way to compare what two models generate."""

import torch
import transformers
from layers import row_errors

_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.05,
}
_LOCAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_SHARED = {**_QWEN, "shared_expert_intermediate_size": 48}
_LINEAR_ATTENTION = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
_DEEPSEEK = {**_ROUTED, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "n_shared_experts": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
_NEMOTRON = {
    **_ROUTED,
    **_MAMBA,
    "head_dim": 32,
    "layers_block_type": ["attention", "moe"],
    "moe_shared_expert_intermediate_size": 48,
}

# name: (model type, config)
WHOLE_BLOCKS = {
    "qwen2": ("qwen2_moe", _QWEN_SHARED),
    "qwen3": ("qwen3_moe", {**_QWEN, "norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", _QWEN_SHARED | _LINEAR_ATTENTION),
    "qwen3.5": ("qwen3_5_moe_text", _QWEN_SHARED | _LINEAR_ATTENTION),
    "mixtral": ("mixtral", _LOCAL),
    "olmoe": ("olmoe", {"num_experts": 8, "num_experts_per_tok": 2}),
    "granite": ("granitemoe", _LOCAL),
    "granite-shared": ("granitemoeshared", {**_LOCAL, "shared_intermediate_size": 16}),
    "deepseek-v2": ("deepseek_v2", _DEEPSEEK | _LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _LATENT),
    "kimi-k2": ("deepseek_v3", _DEEPSEEK | _LATENT | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}),
    "glm-4.5": ("glm4_moe", _DEEPSEEK | {"head_dim": 32}),
    "glm-5": ("glm_moe_dsa", _DEEPSEEK | _LATENT | {"index_head_dim": 16, "index_n_heads": 2}),
    "minimax-m2": ("minimax_m2", {**_LOCAL, "head_dim": 32}),
    "gpt-oss": ("gpt_oss", {**_LOCAL, "head_dim": 32}),
    "nemotron-h": ("nemotron_h", _NEMOTRON),
    "llama4": ("llama4_text", {**_LOCAL, "num_experts_per_tok": 1, "head_dim": 32, "intermediate_size_mlp": 32}),
}
EXPERTS_ONLY = {
    "nemotron-latent": ("nemotron_h", {**_NEMOTRON, "moe_latent_size": 32}),
    "gemma4": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "head_dim": 32,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "deepseek-v4": (
        "deepseek_v4",
        {
            **_ROUTED,
            "num_key_value_heads": 1,
            "head_dim": 32,
            "q_lora_rank": 16,
            "o_groups": 1,
            "o_lora_rank": 16,
            "index_head_dim": 32,
            "index_n_heads": 2,
            "swiglu_limit": 1.0,
            "mlp_layer_types": ["hash_moe", "moe"],
        },
    ),
}
FAMILIES = WHOLE_BLOCKS | EXPERTS_ONLY

NEW_TOKENS = 6
TOLERANCE = 2e-2


def tiny_model(family, device="cpu", dtype=torch.bfloat16, **overrides):
    model_type, fields = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(_COMMON | fields | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    # Defaults leave some of these zero, and experts so small that nothing would show their errors.
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "router.bias", "_proj_bias")):
            tensor.normal_(std=0.1)
        elif name.endswith("tid2eid"):
            tensor.random_(8)
        elif ".experts." in name or name.endswith((".gate.weight", ".router.weight")):
            tensor.normal_(std=config.hidden_size**-0.5)
    return model.to(device)


class FirstOfEquals(torch.overrides.TorchFunctionMode):
    """BF16 logits can tie exactly. The library then takes the lowest id, and torch on the CPU takes any."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        assert result.indices.shape[:-1] == scores.shape[:-1]
        ordered = scores.sort(dim=-1, descending=True, stable=True)
        return type(result)([part[..., : result.indices.shape[-1]].contiguous() for part in ordered])


def generated_logits(model, **options):
    """The logits of each step, with the tokens fixed so that one near-tie does not change all that follows."""
    tokens = torch.randint(3, 96, (4, 5 + NEW_TOKENS), generator=torch.Generator().manual_seed(1))
    output = model.generate(
        tokens[:, :5].to(model.device),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(output.logits)


def assert_same_logits(actual, expected):
    """A near-tie in a BF16 router sends a token to another expert, so one row in eight may differ."""
    errors = row_errors(actual, expected)
    assert errors.isfinite().all()
    assert (errors > TOLERANCE).float().mean() <= 1 / 8, errors
