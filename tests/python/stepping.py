"""Tiny models with heads that decode attention takes, and generate() with its tokens forced."""

import copy
import functools

import torch
import transformers
from layers import row_errors
from tiny_models import tiny_model

import warpdecode as wd

VOCABULARY = 96
_SIZES = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
_HALF_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
WHOLE_STEPS = {
    "qwen3": {"head_dim": 128, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "layer_types": ["full_attention", "sliding_attention"]},
    "gpt-oss": {"sliding_window": 8},
    "mixtral": {"sliding_window": 6},
    "granite": {**_MULTIPLIERS, "attention_multiplier": 0.1, "tie_word_embeddings": True},
    "olmoe": {},
    "glm-4.5": {**_HALF_ROPE, "use_qk_norm": True, "attention_bias": True},
    "minimax-m2": _HALF_ROPE,
}
# With every expert chosen, no near-tie in a router sets two runs apart.
ALL_EXPERTS = {"num_experts_per_tok": 8, "topk_group": 4}


@functools.cache
def _built(family, overrides):
    fields = copy.deepcopy(_SIZES | WHOLE_STEPS[family] if family in WHOLE_STEPS else {})
    model = tiny_model(family, **fields | dict(overrides))
    for name, tensor in model.state_dict().items():
        if name.endswith(("norm.weight", "sinks")):
            tensor.normal_(1, 0.2)
        elif name.endswith("_proj.bias"):
            tensor.normal_(std=0.2)
    return model


def stock_model(family, device, **overrides):
    return copy.deepcopy(_built(family, tuple(overrides.items()))).to(device)


def twins(family, device, *formats, **overrides):
    """An accelerated model and a stock one."""
    ours, stock = (stock_model(family, device, **ALL_EXPERTS | overrides) for _ in range(2))
    wd.accelerate(ours, *formats)
    return ours, stock


def prompts(device, length=5, padding=(0, 3, 1)):
    ids = torch.randint(3, VOCABULARY, (len(padding), length), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class Script(transformers.LogitsProcessor):
    """Scores that follow from the tokens so far, so that no rounding changes the text. `ends` are rows' lengths."""

    def __init__(self, ends=()):
        self.ends, self.calls = ends, []

    def __call__(self, input_ids, scores):
        self.calls.append(input_ids.tolist())
        generator = torch.Generator().manual_seed(int(input_ids.sum()))
        scripted = torch.randn(scores.shape, generator=generator)
        scripted[:, :3] = -torch.inf
        for row, end in enumerate(self.ends):
            scripted[row, 2] = 100 if input_ids.shape[1] + 1 == end else -torch.inf
        return scripted.to(scores.device)


def scripted(model, inputs, steps=10, ends=(), **options):
    options = {"do_sample": False, "logits_processor": [Script(ends)]} | options
    return model.generate(**inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options)


def assert_same_output(ours, stock, tolerance=4e-2):
    assert torch.equal(ours.sequences, stock.sequences)
    assert row_errors(torch.stack(ours.logits), torch.stack(stock.logits)).max() <= tolerance


def assert_same_cache(ours, stock, padding=3):
    """Slots of padding hold nothing that is read."""
    assert type(ours) is type(stock)
    for mine, theirs in zip(ours.layers, stock.layers, strict=True):
        assert type(mine) is type(theirs)
        if getattr(theirs, "keys", None) is None:
            continue
        assert mine.get_seq_length() == theirs.get_seq_length()
        for name in ("keys", "values"):
            assert getattr(mine, name).isfinite().all()
            held = [getattr(layer, name)[:, :, padding : int(theirs.get_seq_length())] for layer in (mine, theirs)]
            assert row_errors(*held).max() <= 6e-2
