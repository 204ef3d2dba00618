"""Greedy text on trained weights: a small MoE, and a dense model whose MLPs are cut by neurons into experts."""

import copy

import pytest
import torch
import transformers

import warpdecode as wd

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPARSE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS = 8
PROMPTS = ("What is the capital of France?", "Write a haiku about rain.", "Why is the sky blue?")
NEW_TOKENS = 32
NEAR_TIE = 2  # steps of BF16 at the size of the logits


def as_mixtral(dense):
    """With a zero router all are chosen with weight 1/8, so down is scaled by 8, which is exact."""
    fields = {key: value for key, value in dense.config.to_dict().items() if key not in ("model_type", "architectures")}
    fields |= {"intermediate_size": dense.config.intermediate_size // EXPERTS, "tie_word_embeddings": False}
    config = transformers.MixtralConfig(**fields, num_local_experts=EXPERTS, num_experts_per_tok=EXPERTS)
    weights = {name: tensor for name, tensor in dense.state_dict().items() if ".mlp." not in name}
    for index, layer in enumerate(dense.model.layers):
        prefix, mlp = f"model.layers.{index}.mlp", layer.mlp
        halves = [part.weight.unflatten(0, (EXPERTS, -1)) for part in (mlp.gate_proj, mlp.up_proj)]
        weights[f"{prefix}.experts.gate_up_proj"] = torch.cat(halves, 1)
        weights[f"{prefix}.experts.down_proj"] = (
            mlp.down_proj.weight.unflatten(1, (EXPERTS, -1)).movedim(1, 0) * EXPERTS
        )
        weights[f"{prefix}.gate.weight"] = torch.zeros(EXPERTS, config.hidden_size)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.load_state_dict(weights)
    return model


def answers(model, tokenizer):
    for prompt in PROMPTS:
        chat = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
        text = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        yield text[0, inputs.input_ids.shape[1] :].tolist(), text


@torch.no_grad()
def with_exact_logits(model, found):
    """In FP32, since BF16 can move a logit by far more than a near-tie."""
    exact = copy.deepcopy(model).float()
    return [(tokens, exact(text[:, :-1]).logits[0, -len(tokens) :]) for tokens, text in found]


def assert_same_or_near_tie(ours, theirs, logits, tokenizer):
    step = next((step for step, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    if step is None:
        print(f"  same {len(ours)} tokens: {tokenizer.decode(ours)!r}")
        return
    best, chosen = logits[step].max().item(), logits[step, ours[step]].item()
    pair = (
        f"{tokenizer.decode(logits[step].argmax())!r} ({best:.2f}) and {tokenizer.decode(ours[step])!r} ({chosen:.2f})"
    )
    print(f"  after {step} tokens, {tokenizer.decode(ours[:step])!r}, FP32 has {pair}")
    assert best - chosen <= NEAR_TIE * torch.finfo(torch.bfloat16).eps * 2 ** torch.tensor(best).abs().log2().floor()


@pytest.mark.parametrize("name", [DENSE, SPARSE])
def test_greedy_text_is_the_same_up_to_a_near_tie(device, name, library_calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = (as_mixtral(model) if name == DENSE else model).to(device)
    stock = with_exact_logits(model, answers(model, tokenizer))
    assert "Paris" in tokenizer.decode(stock[0][0])
    for kind in ("experts", "block"):
        model.set_experts_implementation("warpdecode") if kind == "experts" else wd.accelerate(model)
        library_calls.clear()
        print(f"\n{name}, {kind}:")
        for (ours, _), (theirs, logits) in zip(answers(model, tokenizer), stock, strict=True):
            assert_same_or_near_tie(ours, theirs, logits, tokenizer)
        assert {found for found, _ in library_calls} == {kind}


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_hub_model_quantised_while_loading_still_answers(device, format):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SPARSE)
    tokens, _ = next(answers(wd.from_pretrained(SPARSE, format=format, device_map=device), tokenizer))
    assert "Paris" in tokenizer.decode(tokens)
