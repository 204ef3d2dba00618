"""Whole steps on trained weights: how far each next-token distribution is from FP32 transformers'."""

import torch
import transformers

import warpdecode as wd

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain at length how a river shapes its valley, from the source to the sea."
STEPS = 300


def load(dtype, device):
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)


def test_forced_steps_are_no_further_from_fp32_than_stock_is(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    settings = {"max_new_tokens": STEPS, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}

    model = load(torch.bfloat16, device)
    stock = model.generate(**prompt, **settings, do_sample=True)
    text = stock.sequences
    assert wd.accelerate(model).step.kind == "whole"
    ours = model.generate(**prompt, **settings, prefix_allowed_tokens_fn=lambda _, so_far: [int(text[0, len(so_far)])])
    with torch.no_grad():
        exact = load(torch.float32, device)(text[:, :-1], logits_to_keep=STEPS).logits[0].double().log_softmax(-1)

    mine, theirs = (
        (exact.exp() * (exact - torch.cat(output.logits).double().log_softmax(-1))).sum(-1) for output in (ours, stock)
    )
    print(f"\nKL from FP32 over {STEPS} steps, ours and stock's: mean {mine.mean():.2e} {theirs.mean():.2e}", end=", ")
    print(f"median {mine.median():.2e} {theirs.median():.2e}, most {mine.max():.2e} {theirs.max():.2e}")
    assert mine.mean() <= theirs.mean()
