"""Times one layer's experts on the CPU, in each format and with torch's grouped BF16 matmul, taking turns."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import warpdecode

LAYER, MATMULS = "torch, the layer", "torch, its matmuls alone"


def stock_experts(hidden: int, intermediate: int, count: int) -> Qwen3MoeExperts:
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=count)
    config._experts_implementation = "grouped_mm"
    experts = Qwen3MoeExperts(config).bfloat16()
    for weights in experts.parameters():
        weights.data.copy_(torch.randn(weights.shape[1:]) / weights.shape[2] ** 0.5)
    return experts


def matmuls_alone(stock: Qwen3MoeExperts, x: Tensor, ids: Tensor) -> Callable[[], object]:
    """With the tokens already sorted, and without the activation or the sum over experts."""
    inputs = x.repeat(ids.shape[1], 1)
    neurons = inputs.new_ones(len(inputs), stock.down_proj.shape[2])
    ends = ids.flatten().bincount(minlength=len(stock.down_proj)).cumsum(0).int()
    pairs = (inputs, stock.gate_up_proj), (neurons, stock.down_proj)
    return lambda: [torch.nn.functional.grouped_mm(rows, weights.mT, offs=ends) for rows, weights in pairs]


def median_ms(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


@torch.no_grad()
def main(arguments: list[str] | None = None) -> dict[int, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--shape", nargs=4, type=int, default=[1024, 512, 32, 8], metavar=("H", "I", "E", "K"), help="K is the top-k")
    add("--formats", nargs="+", choices=warpdecode.format_names(), default=warpdecode.format_names())
    add("--tokens", nargs="+", type=int, default=[64, 256, 1024, 2048], help="batch sizes")
    add("--repeats", type=int, default=5, help="calls of each")
    options = parser.parse_args(arguments)
    hidden, intermediate, count, top_k = options.shape
    if min(*options.shape, *options.tokens, options.repeats) < 1 or top_k > count:
        parser.error("every number must be at least 1, and K at most E")
    torch.manual_seed(0)
    stock = stock_experts(hidden, intermediate, count)
    gate, up = stock.gate_up_proj.data.chunk(2, dim=1)
    plain = warpdecode.Experts(gate, up, stock.down_proj.data)
    ours = {format: plain.quantized(format) for format in options.formats}
    columns = {}
    for tokens in options.tokens:
        x = torch.randn(tokens, hidden).bfloat16()
        weights, ids = torch.rand(tokens, count).topk(top_k)
        calls: dict[str, Callable[[], object]] = {LAYER: functools.partial(stock, x, ids, weights.bfloat16())}
        calls[MATMULS] = matmuls_alone(stock, x, ids)
        calls |= {format: functools.partial(experts, x, ids, weights) for format, experts in ours.items()}
        columns[tokens] = median_ms(calls, options.repeats)
    print("| ms, by tokens |", " | ".join(map(str, columns)), "|\n|---|" + "--:|" * len(columns))
    for name in calls:
        print(f"| {name} |", " | ".join(f"{column[name]:.1f}" for column in columns.values()), "|")
    return columns


if __name__ == "__main__":
    main()
