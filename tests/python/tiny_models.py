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
_KIMI_LINEAR = {
    **_LATENT,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_head_dim": 16,
    "linear_num_heads": 2,
}
_MINIMAX_M3 = {
    **_LOCAL,
    "head_dim": 32,
    "rotary_dim": 16,
    "shared_intermediate_size": 48,
    "dense_intermediate_size": 32,
    "swiglu_alpha": 1.5,
    "swiglu_limit": 1.0,
}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 2, "hc_count": 2, "hc_lowrank": 8}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
_GLM_5_3 = {
    **_ROUTED,
    **_LATENT,
    "qk_rope_head_dim": 0,
    "mlp_layer_types": ["dense", "sparse"],
    "layer_types": ["linear_attention", "full_attention"],
    "linear_head_dim": 16,
    "linear_num_heads": 2,
    "index_head_dim": 16,
    "index_n_heads": 2,
    "swiglu_limit": 1.0,
}
_STEP = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "share_expert_dim": 48,
    "head_dim": 32,
    "moe_layers_enum": "0,1",
    "sliding_window": 16,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0.0, 0.5],
    "swiglu_limits_shared": [0.0, 0.25],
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
    "mistral4": ("mistral4", _DEEPSEEK | _LATENT | {"head_dim": 16}),
    "mimo-v2": ("mimo_v2_flash", _ROUTED | {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1}),
    "kimi-linear": ("kimi_linear", _KIMI_LINEAR),
    "lfm2": ("lfm2_moe", _QWEN | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}),
    "ernie-4.5": ("ernie4_5_moe", {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 32, "use_bias": True}),
    "hunyuan": ("hunyuan_v1_moe", {"num_experts": 8, "moe_topk": [3, 2], "head_dim": 32}),
    "hunyuan-3": ("hy_v3", _QWEN | {"head_dim": 32}),
    "cohere": ("cohere2_moe", {"num_experts": 8, "num_shared_experts": 2, "head_dim": 32, "logit_scale": 1.0}),
    "phi": ("phimoe", _LOCAL | {"router_jitter_noise": 0.1}),
    "qwen4-exp": ("qwen4_exp_text", _QWEN_SHARED | _LINEAR_ATTENTION | _INDEXER),
    "minimax-m3": ("minimax_m3_vl_text", _MINIMAX_M3),
    "glm-4.5v": ("glm4v_moe_text", _DEEPSEEK | {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}),
    "glm-5.3": ("glm5_next_text", _GLM_5_3),
    "step-3.7": ("step3p5", _STEP),
    "qwen3-omni": ("qwen3_omni_moe_text", _QWEN | {"head_dim": 32, "rope_parameters": _MROPE}),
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

_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2, "image_size": 4}
VISION_BY_LAYERS = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}
_BY_DEPTH = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}
_AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 16}
OMNI_ENCODERS = {
    "vision_config": _BY_DEPTH | {"num_position_embeddings": 4, "deepstack_visual_indexes": []},
    "audio_config": _AUDIO | {"downsample_hidden_size": 8, "output_dim": 64},
}
# Families that are released only inside a multimodal model. name: (its model type, the rest of its config)
WRAPPERS = {
    "minimax-m3": ("minimax_m3_vl", {"vision_config": VISION_BY_LAYERS, "projector_hidden_size": 16}),
    "glm-4.5v": ("glm4v_moe", {"vision_config": _BY_DEPTH}),
    "glm-5.3": ("glm5_next", {"vision_config": _BY_DEPTH | {"projection_intermediate_size": 16}}),
    "step-3.7": ("step3p7", {"vision_config": VISION_BY_LAYERS}),
    "qwen3-omni": ("qwen3_omni_moe_thinker", OMNI_ENCODERS | {"vision_start_token_id": 151652}),
}

NEW_TOKENS = 6
TOLERANCE = 2e-2


def new_model(model_type, fields, wrapper=None, **options):
    config = transformers.AutoConfig.for_model(model_type, **(_COMMON | fields))
    factory = transformers.AutoModelForCausalLM.from_config
    if wrapper is not None:
        config = transformers.AutoConfig.for_model(wrapper[0], text_config=config.to_dict(), **wrapper[1])
        factory = transformers.AutoModelForImageTextToText.from_config
    elif model_type == "mistral4":  # no auto class has it
        factory = transformers.Mistral4ForCausalLM._from_config
    torch.manual_seed(0)
    return factory(config, **options).eval()


def tiny_model(family, device="cpu", dtype=torch.bfloat16, **overrides):
    model_type, fields = FAMILIES[family]
    model = new_model(model_type, fields | overrides, WRAPPERS.get(family), dtype=dtype)
    config = model.config.get_text_config()
    # Defaults leave some of these zero, and experts so small that nothing would show their errors.
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias", "router.bias", "_proj_bias")):
            tensor.normal_(std=0.1)
        elif name.endswith("tid2eid"):
            tensor.random_(8)
        elif ".experts." in name or name.endswith((".gate.weight", ".router.weight", ".wg.weight")):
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
