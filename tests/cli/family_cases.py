"""A tiny model of each family, saved by transformers."""

import tiny_models
import torch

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
    "lfm2-unbiased": ("lfm2", None, {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
    "mistral4": ("mistral4", None, {"n_routed_experts": 16}),
    "cohere-sigmoid": ("cohere", None, {"expert_selection_fn": "sigmoid", "shared_expert_combination_strategy": "sum"}),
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
    wrapper = (tiny_models.WRAPPERS | WRAPPERS).get(name)
    options = {"dtype": torch.bfloat16, "experts_implementation": "eager"}
    model = tiny_models.new_model(model_type or usual_type, usual | changes | overrides, wrapper, **options)
    _make_every_part_count(decoder_layer(model, LAYER), model.config.get_text_config().hidden_size)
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


def _prune(block):
    """To five experts of 24 neurons, while the config still has eight of 32."""
    experts, kept = block.experts, [0, 2, 3, 5, 7]
    block.gate.num_experts = experts.num_experts = len(kept)
    block.gate.weight.data = block.gate.weight[kept]
    experts.gate_up_proj.data = experts.gate_up_proj[kept].unflatten(1, (2, -1))[:, :, :24].flatten(1, 2)
    experts.down_proj.data = experts.down_proj[kept, :, :24]


def make(name, folder):
    model = tiny_model(name.removesuffix("-sharded").removesuffix("-fused").removesuffix("-pruned"))
    if name.endswith("-pruned"):
        _prune(decoder_layer(model, LAYER).mlp)
    options = {"max_shard_size": "20KB"} if name.endswith("-sharded") else {}
    model.save_pretrained(folder / "checkpoint", save_original_format=not name.endswith("-fused"), **options)
    states = random_states(TOKENS, model.config.get_text_config().hidden_size)
    write_block_case(folder, model, LAYER, states, with_bf16=True)
