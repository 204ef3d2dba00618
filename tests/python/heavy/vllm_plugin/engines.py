"""Tiny saved models in a whole vLLM engine, and their distance from transformers in FP32."""

import contextlib
import copy
import itertools
import random

import torch
from cpu_rig import capture_graphs
from tiny_models import tiny_model
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import warpdecode as wd

VOCABULARY = 96
_SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_SIZES |= {"intermediate_size": 256, "max_position_embeddings": 1024, "initializer_range": 0.04}
_HYBRID = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
_FIELDS = {
    "qwen3": {"moe_intermediate_size": 256, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "gpt-oss": {"sliding_window": 20, "intermediate_size": 224},
    "granite": {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.2},
    "glm-4.5": {"moe_intermediate_size": 256, "use_qk_norm": True, "attention_bias": True},
    # transformers 5.17 reads the factor, and not rotary_dim.
    "minimax-m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 32, "partial_rotary_factor": 0.5},
    "qwen2": {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 128},
    "qwen3.5": _HYBRID,
    "qwen3-next": _HYBRID,
    "hunyuan-3": {"first_k_dense_replace": 1, "expert_hidden_dim": 32, "route_norm": True, "qk_norm": True},
    "ernie-4.5": {"use_bias": False},  # vLLM leaves some of those biases out
    "cohere": {"tie_word_embeddings": True},  # vLLM always ties them
}


def save(folder, family, format=None, dense_format=None, seed=0, **fields):
    """Returns the model in BF16, with the values that the saved weights stand for."""
    model = tiny_model(family, **(_SIZES | _FIELDS.get(family, {}) | fields))
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(("norm.weight", "sinks", "_proj.bias")):
            tensor.add_(0.2 * torch.randn_like(tensor))
        elif ".experts." in name:
            tensor.normal_(std=1 / 16)
    if format is not None:
        wd.accelerate(model, format, 32 if "int4" in format else 0, dense_format=dense_format)
    model.save_pretrained(folder)
    if format is not None:
        wd.restore(model)
    return model


@contextlib.contextmanager
def engine(folder, graphs=(), **options):
    """`graphs` are the sizes of the batches that are captured."""
    compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY" if graphs else "NONE"}
    compilation |= {"decode_cudagraph_capture_request_sizes": list(graphs)} if graphs else {}
    defaults = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 48, "block_size": 16}
    defaults |= {"kv_cache_memory_bytes": 1 << 23, "compilation_config": compilation, "max_logprobs": -1}
    defaults |= {"kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False}}
    llm = LLM(str(folder), skip_tokenizer_init=True, **(defaults | options))
    try:
        if graphs and not torch.cuda.is_available():
            llm.collective_rpc(capture_graphs)
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, lengths=(3, 70, 17, 40, 9), seed=0, shortest=6, stagger=2, temperature=0, prefixes=1):
    """Prompts that share a prefix, are cut into chunks, and end at different steps. Returns tokens and log-probs."""
    source = random.Random(seed)
    starts = [[source.randrange(3, VOCABULARY) for _ in range(32)] for _ in range(prefixes)]
    prompts = [
        (start[: length // 2] + source.choices(range(3, VOCABULARY), k=length))[:length]
        for start, length in zip(itertools.cycle(starts), lengths)
    ]
    rules = [
        SamplingParams(
            temperature=temperature, seed=tokens, max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False
        )
        for tokens in range(shortest, shortest + stagger * len(prompts), stagger)
    ]
    results = []
    for answer in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], rules, use_tqdm=False):
        rows = [[step[token].logprob for token in range(VOCABULARY)] for step in answer.outputs[0].logprobs]
        results.append(([*answer.prompt_token_ids, *answer.outputs[0].token_ids], torch.tensor(rows)))
    return results


@torch.no_grad()
def distances(model, results):
    """Of vLLM, and of transformers in BF16: each token's root mean square error in the log-probs."""
    exact, served, stock = copy.deepcopy(model).float(), [], []
    for tokens, found in results:
        wanted, rounded = (
            one(torch.tensor([tokens[:-1]])).logits[0, -len(found) :].float().log_softmax(1) for one in (exact, model)
        )
        served.append((found - wanted).square().mean(1).sqrt())
        stock.append((rounded - wanted).square().mean(1).sqrt())
    return torch.cat(served), torch.cat(stock)


def assert_close_to(model, results, engine_results=None):
    """No further than transformers in BF16, or than another engine, but for the few tokens where rounding changes a
    choice of experts."""
    served, stock = distances(model, results)
    if engine_results is not None:
        stock, rounded = (errors.median() for errors in distances(model, engine_results))
        assert stock <= 10 * rounded, "the other engine runs another model; FP8 activations cost about five times"
    print(f"{len(served)} tokens: a median error of {served.median():.4f}, against {stock.median():.4f}")
    assert served.median() <= stock.median()
    assert (served > 3 * stock.clamp(min=stock.median())).float().mean() <= 0.15


def _prepare_every_step(worker):
    from warpdecode.vllm import repeats

    repeats.detach(worker.model_runner)


def repeated_and_afresh(llm):
    """The same answers with repeated steps and without. They cross pages and a window, and each samples its own way."""
    prompts = [{"prompt_token_ids": list(range(3, length))} for length in (17, 8, 30)]
    elaborate = (
        {"max_tokens": 24, "temperature": 2, "presence_penalty": 0.5, "repetition_penalty": 1.3, "logprobs": 3},
        {"max_tokens": 9, "temperature": 0, "prompt_logprobs": 1},
        {"max_tokens": 16, "temperature": 1.5, "min_p": 0.05, "logit_bias": {7: 1}, "logprobs": 3},
    )
    plain = [{"max_tokens": tokens, "temperature": heat} for tokens, heat in ((24, 1), (9, 0), (16, 0.7))]

    def answers(rules):
        rules = [SamplingParams(**rule, seed=1, ignore_eos=True, detokenize=False) for rule in rules]
        found = llm.generate(prompts, rules, use_tqdm=False)
        return [(one.prompt_logprobs, one.outputs[0].token_ids, one.outputs[0].logprobs) for one in found]

    repeated = answers(elaborate), answers(plain)
    llm.collective_rpc(_prepare_every_step)
    return repeated, (answers(elaborate), answers(plain))
