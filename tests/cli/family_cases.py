"""A tiny model of each family, saved by transformers."""

import tiny_models
import torch
import transformers

from reference import Block, decoder_layer, random_states, write_block_case

LAYER = 1
TOKENS = 48

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "layer_types": ["mamba", "attention"]}

# name: (the tiny model that it starts from, its own model type, changes to the config)
VARIANTS = {
    "granite-hybrid": ("granite-shared", "granitemoehybrid", _MAMBA),
    "deepseek-v2-lite": ("deepseek-v2", None, {"topk_method": "greedy", "n_shared_experts": 2}),
    "deepseek-v3": ("deepseek-v3", None, {"n_routed_experts": 16, "num_experts_per_tok": 3}),
    "deepseek-v3.2": ("glm-5", "deepseek_v32", {}),
    "glm-4-lite": ("deepseek-v3", "glm4_moe_lite", {"norm_topk_prob": False}),
    "deepseek-v4-hash": ("deepseek-v4", None, {"mlp_layer_types": ["hash_moe", "hash_moe"]}),
    "qwen3-vl": ("qwen3", "qwen3_vl_moe_text", {"head_dim": 32}),
    "kimi-k2.5": ("kimi-k2", None, {}),
}

# name: (the wrapper's model type, the rest of its config)
WRAPPERS = {
    "qwen3.5-multimodal": ("qwen3_5_moe", {"vision_config": _QWEN_VISION}),
    "qwen3-vl": ("qwen3_vl_moe", {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []}}),
    "kimi-k2.5": ("kimi_k25", {"vision_config": _VISION | {"patch_size": 2}, "projection_hidden_size": 16}),
    "gemma4-multimodal": ("gemma4", {}),
    "llama4-multimodal": (
        "llama4",
        {
            "vision_config": _VISION
            | {"image_size": 4, "patch_size": 2, "vision_output_dim": 16}
            | {"projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
}


def tiny_model(name, **overrides):
    family, model_type, changes = VARIANTS.get(name, (name.removesuffix("-multimodal"), None, {}))
    usual_type, usual = tiny_models.FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        model_type or usual_type, **(tiny_models._COMMON | usual | changes | overrides)
    )
    factory = transformers.AutoModelForCausalLM
    if name in WRAPPERS:
        wrapper_type, fields = WRAPPERS[name]
        config = transformers.AutoConfig.for_model(wrapper_type, text_config=config.to_dict(), **fields)
        factory = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = factory.from_config(config, dtype=torch.bfloat16, experts_implementation="eager").eval()
    _make_every_part_count(decoder_layer(model, LAYER), config.get_text_config().hidden_size)
    return model


def _make_every_part_count(layer, hidden):
    """Sizes the weights so that every term of the block is about 1, and clamps are reached."""
    block = Block(layer)
    for name, tensor in layer.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(8)
        elif name.endswith("bias"):
            tensor.normal_(std=0.1)
        elif tensor.ndim >= 2:
            tensor.normal_(std=hidden**-0.5)
    if hasattr(block.module.experts, "alpha"):
        block.module.experts.gate_up_proj.data *= 4
        block.module.experts.down_proj_bias.data *= 16


def make(name, folder):
    model = tiny_model(name.removesuffix("-sharded").removesuffix("-fused"))
    options = {"max_shard_size": "20KB"} if name.endswith("-sharded") else {}
    model.save_pretrained(folder / "checkpoint", save_original_format=not name.endswith("-fused"), **options)
    states = random_states(TOKENS, model.config.get_text_config().hidden_size)
    write_block_case(folder, model, LAYER, states, with_bf16=True)
