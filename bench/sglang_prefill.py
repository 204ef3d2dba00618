"""Serves Llama-3.1-8B's shape in SGLang with the suite's paged prefill winner in the place of FlashAttention-3.

It verifies the kernel on the server's own shapes, checks the logits, and times the first token. docs/sglang.md gives
the method, and sglang_hooks.py has the few lines that put the kernel in.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from serving import Row
from sglang_server import Server, launch

PROBLEM = Path(__file__).parents[1] / "problems/gpu/paged_prefill"
LLAMA = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
LLAMA |= {"max_position_embeddings": 131072, "rope_theta": 5e5}
CHUNK_TOKENS = 8192
CACHE_TOKENS = 2 * CHUNK_TOKENS
COMPARED_LOGITS = 4096
MATCH = 0.2  # of the difference that another context makes


def verify(folder: Path, lengths: list[int]) -> Path:
    """`warpforge.load` serves only shapes that were verified, so a copy of the problem gets the server's."""
    problem, run = folder / PROBLEM.name, folder / "run"
    shutil.copytree(PROBLEM / "solutions", problem / "solutions", dirs_exist_ok=True)
    shutil.copy(PROBLEM / "definition.json", problem)
    template = json.loads((PROBLEM / "workload.jsonl").read_text().splitlines()[0])
    template["inputs"]["sm_scale"]["value"] = 128**-0.5  # to the last bit, as SGLang computes it
    with (problem / "workload.jsonl").open("w") as file:
        for length in lengths:
            axes = {"batch": 1, "total_q": length, "total_kv": length, "num_pages": CACHE_TOKENS + 1}  # one pads
            print(json.dumps(template | {"uuid": f"prompt-{length}", "axes": axes}), file=file)
    command = [sys.executable, "-c", "from warpforge._command import main; main()"]  # the installed `warpforge`
    subprocess.run([*command, "verify", problem, "--out", run, "--baseline", "eager", "--calls", "10"], check=True)
    return run


@contextlib.contextmanager
def servers(run: Path, lengths: list[int], more_flags: list[str]) -> Iterator[tuple[Server, Server]]:
    """Stock, and one with the winner."""
    flags = ["--attention-backend", "fa3", "--max-total-tokens", str(CACHE_TOKENS)]
    flags += ["--chunked-prefill-size", str(CHUNK_TOKENS), *more_flags]
    hook = json.dumps({"run": str(run), "lengths": lengths})
    with tempfile.TemporaryDirectory() as model:
        transformers.LlamaConfig(**LLAMA, architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(model)
        with launch(model, flags) as stock, launch(model, flags, BENCH_PREFILL_WINNER=hook) as winner:
            stock.wait()
            winner.wait()
            yield stock, winner


def logits(server: Server, prompt: list[int]) -> torch.Tensor:
    """Of the first new token, up to a constant."""
    (report,) = server.generate([prompt], 1, return_logprob=True, token_ids_logprob=[list(range(COMPARED_LOGITS))])
    return torch.tensor([value for value, *_ in report["output_token_ids_logprobs"][0]])


def check(stock: Server, winner: Server, length: int) -> Row:
    prompt = stock.prompt(length)
    wanted = logits(stock, prompt)
    difference = (logits(winner, prompt) - wanted).std().item()
    control = (logits(stock, stock.prompt(length - 1) + prompt[-1:]) - wanted).std().item()
    if f"the winner serves prompts of {length} tokens" not in winner.said():
        raise RuntimeError(f"FlashAttention-3 kept the prompt of {length} tokens")
    if not difference < MATCH * control:
        raise RuntimeError(f"at {length} tokens the logits differ by {difference}, and another context's by {control}")
    return {"difference": difference, "control": control}


def first_tokens(stock: Server, winner: Server, length: int, repeats: int) -> Row:
    times: dict[Server, list[float]] = {stock: [], winner: []}
    for repeat in range(repeats):
        prompt = stock.prompt(length)
        for server in (stock, winner) if repeat % 2 else (winner, stock):  # the second finds a warmer card
            times[server].append(1e3 * server.complete([prompt], 1))
    ratios = [before / after for before, after in zip(times[stock], times[winner], strict=True)]
    row = {"tokens": length, "stock_ms": statistics.median(times[stock]), "winner_ms": statistics.median(times[winner])}
    return row | {"speed_up_quartiles": statistics.quantiles(ratios)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[200, 750, 2000, 4500, 8000], metavar="TOKENS")
    parser.add_argument("--repeats", type=int, default=12)
    parser.add_argument("--out", type=Path, help="keep the verified kernel here, for later calls with the same prompts")
    parser.add_argument("flags", nargs="*", help="after --, more flags for both servers")
    options = parser.parse_args(arguments)
    if min(*options.prompts, options.repeats) < 2 or max(options.prompts) > CHUNK_TOKENS:
        parser.error(f"prompts must have 2 to {CHUNK_TOKENS} tokens, and --repeats must be at least 2")
    lengths = sorted(set(options.prompts))
    with tempfile.TemporaryDirectory() as folder:
        run = verify((options.out or Path(folder)).absolute(), lengths)
        with servers(run, lengths, options.flags) as pair:
            for length in lengths:
                row = check(*pair, length) | first_tokens(*pair, length, options.repeats)
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
