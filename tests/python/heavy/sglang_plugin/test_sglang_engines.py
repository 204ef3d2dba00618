"""Tiny saved checkpoints in whole SGLang engines on a GPU, and their distance from transformers in FP32."""

import copy
import json
import random

import pytest
import sglang
import torch
import transformers
from layers import planned_designs
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model

VOCABULARY = 96
BLOCK = 128
SIZES = {"hidden_size": 256, "moe_intermediate_size": 1536, "intermediate_size": 256, "max_position_embeddings": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "initializer_range": 0.02}
GRAPHS = [1, 4, 48, 64, 80, 104]
ENGINE = {"skip_tokenizer_init": True, "log_level": "info", "max_total_tokens": 8192, "max_running_requests": 104}
ENGINE |= {"cuda_graph_bs_decode": GRAPHS, "cuda_graph_bs_prefill": [48, 256], "mem_fraction_static": 0.99}
# Sampled tokens vary, where greedy ones soon repeat, and one seed gives both engines mostly the same ones.
ENGINE |= {"random_seed": 0, "sampling_backend": "pytorch"}
# Sequences, and new tokens for each: a batch for each graph, with and without padding.
BATCHES = ((1, 400), (3, 140), (40, 24), (64, 16), (65, 16), (97, 12))


def to_fp8(folder):
    """Returns a folder with the values that the FP8 weights stand for, in FP32.

    Only the experts: attention's FP8 activations change a tenth of the tokens' choices, however exact the experts are.
    """
    stored, exact = load_file(folder / "model.safetensors"), {}
    for name, weights in list(stored.items()):
        exact[name] = weights.float()
        if ".experts." in name:
            blocks = exact[name].view(-1, BLOCK, weights.shape[1] // BLOCK, BLOCK)
            # Scales that differ widely, so that a block which takes another's shows.
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448 * (1 + 3 * torch.rand_like(blocks[:, :1, :, :1]))
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            stored[name], stored[f"{name}_scale_inv"] = codes.view_as(weights), scales[:, 0, :, 0].contiguous()
            exact[name] = (codes.float() * scales).view_as(weights)
    config = json.loads((folder / "config.json").read_text())
    rule = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    rule["modules_to_not_convert"] = [name.removesuffix(".weight") for name in exact if ".self_attn." in name]
    for place, tensors, more in ((folder, stored, {"quantization_config": rule}), (folder / "exact", exact, {})):
        place.mkdir(exist_ok=True)
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
        (place / "config.json").write_text(json.dumps(config | more))
    return folder / "exact"


def save(folder, family, format):
    """Returns the model in FP32."""
    tiny_model(family, **SIZES).save_pretrained(folder)
    source = to_fp8(folder) if format == "fp8" else folder
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def generate(folder):
    """For each batch and sequence, its tokens and the log-probs of its new ones."""
    source, batches = random.Random(0), []
    with sglang.Engine(model_path=str(folder), **ENGINE) as engine:
        for count, tokens in BATCHES:
            prompts = [source.choices(range(3, VOCABULARY), k=source.randint(2, 40)) for _ in range(count)]
            rule = {"temperature": 1, "ignore_eos": True, "max_new_tokens": tokens}
            wanted = [list(range(VOCABULARY))] * count
            answers = engine.generate(None, rule, prompts, return_logprob=True, token_ids_logprob=wanted)
            steps = [answer["meta_info"]["output_token_ids_logprobs"] for answer in answers]
            rows = [torch.tensor([[value for value, *_ in step] for step in one]) for one in steps]
            sequences = [prompt + answer["output_ids"] for prompt, answer in zip(prompts, answers, strict=True)]
            batches.append(list(zip(sequences, rows, strict=True)))
    return batches


@torch.no_grad()
def distances(model, batch):
    """Each token's root mean square error in the log-probs."""
    errors = []
    for tokens, found in batch:
        wanted = model(torch.tensor([tokens[:-1]])).logits[0, -len(found) :].log_softmax(1)
        errors.append((found - wanted).square().mean(1).sqrt())
    return torch.cat(errors)


def is_no_further(served, stock):
    """But for the few tokens where rounding changes a choice of experts."""
    far = (served > 3 * stock.median()).float().mean()
    print(f"{len(served)} tokens: a median error of {served.median():.5f}, against {stock.median():.5f}; {far:.1%} far")
    return served.median() <= stock.median() and far <= 0.1


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_the_batches_meet_each_design(format):
    designs = planned_designs(tiny_model("qwen3", **SIZES).config, format, GRAPHS)
    assert designs == ["tile", "tile", "ring", "ring", "ring", "grouped"]


@pytest.mark.parametrize(
    ("family", "format", "line"),
    [
        ("qwen3", "bf16", "runs routers and routed experts in bf16"),
        ("qwen3", "fp8", "runs routers and routed experts in fp8"),
        ("glm-4.5", "bf16", "runs routed experts in bf16, and leaves their routers to SGLang"),
    ],
    ids=["qwen3-bf16", "qwen3-fp8", "glm-bf16"],
)
def test_answers_are_no_further_from_fp32_than_stock_sglangs(family, format, line, tmp_path, monkeypatch, capfd):
    model = save(tmp_path, family, format)
    served = generate(tmp_path)
    assert capfd.readouterr().err.count(f"warpdecode {line}") == 1
    monkeypatch.setenv("WARPDECODE_SGLANG", "0")
    stock = [distances(model, batch) for batch in generate(tmp_path)]
    assert "warpdecode leaves MoE blocks to SGLang (WARPDECODE_SGLANG is 0)" in capfd.readouterr().err
    verdicts = [is_no_further(distances(model, ours), theirs) for ours, theirs in zip(served, stock, strict=True)]

    other = copy.deepcopy(model)
    for name, weights in other.state_dict().items():
        if name.endswith("experts.down_proj"):
            weights[::2] *= 1.5  # were all scaled, the next norm would undo most of it
    controls = [is_no_further(distances(other, ours), theirs) for ours, theirs in zip(served, stock, strict=True)]
    assert max(errors.median() for errors in stock) < 0.05  # FP8 activations cost 0.02; a broken engine, 0.3
    assert all(verdicts)
    assert not any(controls)
