"""The peer benchmark's reference and launches, on the CPU. Triton's kernels run in its interpreter."""

import dataclasses
import json
import math
import os
import random
import subprocess
import zipfile
from types import SimpleNamespace

import pytest
import torch

from peers import fetch, library, sorting
from peers.cases import Case
from peers.method import SHAPES, Shape
from peers.problem import CHECKED_TOKENS, Layer, Layers, Scope, Workload
from peers.registry import PEERS
from peers.sweep import FINALISTS, Effort, best_pair
from warpdecode import abi

SHAPE = Shape(hidden=256, intermediate=128, experts=8, top_k=2)
CPU = torch.device("cpu")


def error_of(call, workload):
    return workload.errors([call(index) for index in range(workload.calls)])[0]


def needs_vllm():
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("`make test-peers` runs this")


@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_the_library_matches_the_reference(format):
    workload = Workload(Layers(SHAPE, format, CPU, cache_bytes=50_000), 3, "skewed")
    for entry in library.entries(workload):
        assert 2e-3 < error_of(entry.call, workload) < 3e-3


@pytest.mark.parametrize(("format", "timed"), [("fp8", True), ("bf16", True), ("mxfp4", False)])
def test_invariance_has_a_column_where_it_changes_the_kernels(format, timed):
    workload = Workload(Layers(SHAPE, format, CPU), 8, "skewed", least_calls=2)
    assert ("warpdecode-invariant" in [entry.kernel for entry in library.entries(workload)]) == timed


def test_packed_weights_are_the_same_layer_in_three_quarters_of_the_bytes():
    workload = Workload(Layers(SHAPE, "bf16", CPU), 3, "uniform", least_calls=2)
    packed = list(library.entries(workload))[-1]
    assert packed.kernel == "warpdecode-packed"
    assert 0.75 < packed.bytes / workload.distinct_bytes() < 0.78


def test_logits_lead_to_the_routing_of_the_reference():
    workload = Workload(Layers(SHAPE, "fp8", CPU), 4, "uniform", least_calls=2, scope=Scope.TOP_K)
    assert torch.equal(workload.logits[1].topk(2).indices.sort().values, workload.ids[1].long().sort().values)
    assert error_of(next(library.entries(workload)).call, workload) < 3e-3


def test_a_whole_block_routes_as_it_was_drawn_and_counts_its_router():
    layers = Layers(SHAPE, "fp8", CPU, cache_bytes=50_000)
    drawn, block = (Workload(layers, 4, "uniform", scope=scope) for scope in (Scope.EXPERTS, Scope.BLOCK))
    assert torch.equal(block.host_ids.sort().values, drawn.host_ids.sort().values)
    assert block.distinct_bytes() == drawn.distinct_bytes() + 2 * SHAPE.experts * SHAPE.hidden
    assert error_of(next(library.entries(block)).call, block) < 3e-3


def test_transformers_matches_the_reference():
    from peers import transformers_peer

    workload = Workload(Layers(SHAPE, "bf16", CPU), 3, "uniform", least_calls=2)
    errors = {entry.kernel: error_of(entry.call, workload) for entry in transformers_peer.entries(workload)}
    assert errors.keys() == {"grouped_mm", "batched_mm"}
    assert max(errors.values()) < 6e-3


def test_monomoe_gets_gate_and_up_rows_in_turns_of_eight():
    from peers.monomoe_peer import interleaved

    rows = torch.arange(32, dtype=torch.uint8).view(1, 32, 1).expand(2, 32, 4).contiguous()
    assert interleaved(rows)[1, :, 3].tolist() == [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]


@pytest.mark.parametrize("seed", range(20))
def test_a_sweep_finds_each_gemms_best_and_its_finalists_find_it_again(seed, monkeypatch):
    draw, variants = random.Random(seed), list(range(12))
    first_times, second_times = ([*draw.sample(range(0, 100, 5), 11), math.inf] for _ in range(2))

    def time_of(first, second, final):
        return first_times[first] + second_times[second] + (0 if final else draw.uniform(0, 14))

    found = best_pair([(variants, variants)], time_of)
    assert (first_times[found.first], second_times[found.second]) == (min(first_times), min(second_times))

    module = SimpleNamespace(variants=lambda *_: variants, defaults=lambda *_: [11])
    monkeypatch.setitem(PEERS, "peer", SimpleNamespace(module=lambda: module))
    row = {"kernel": "peer", "model": "olmoe", "format": "fp8", "routing": "uniform", "tokens": 2}
    earlier, case = [row | {"finalists": found.finalists}], Case("olmoe", "fp8", (2, 4))
    lineups = Effort(earlier).lineups("peer", case, "uniform", 2)
    assert [len(each) for each in lineups[0]] == [FINALISTS, FINALISTS]
    assert best_pair(lineups, time_of) == found
    assert Effort(earlier).lineups("peer", case, "uniform", 4) == [(variants, variants)]
    assert Effort(earlier, quick=True).lineups("peer", case, "uniform", 2) == [([11, found.first], [11, found.second])]


def test_variants_of_different_lineups_are_never_paired():
    times = {(1, 2): 9, (3, 4): 8, (5, 4): 7}
    found = best_pair([([1], [2]), ([3, 5], [4])], lambda first, second, _: times[first, second])
    assert (found.first, found.second) == (5, 4)


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_shapes_and_routing_are_those_of_the_command(routing):
    sizes = ["--hidden=32", "--intermediate=32", "--experts=512", "--top-k=10", "--tokens=9", f"--routing={routing}"]
    command = [abi.library_path().parent / "warpdecode", "bench", *sizes, "--device=cpu", "--replays=1", "--json"]
    row = json.loads(subprocess.run([*command, "--no-check"], check=True, capture_output=True).stdout)["rows"][0]
    workload = Workload(Layers(Shape(32, 32, 512, 10), "bf16", CPU), 9, routing, least_calls=row["calls"])
    assert workload.distinct_bytes() == row["bytes"]
    assert SHAPES["dsv3-tp8"] == Shape(hidden=7168, intermediate=256, experts=256, top_k=8)


def test_a_large_batch_is_sampled_to_its_last_token_and_takes_few_calls_and_copies():
    layers = Layers(SHAPE, "bf16", CPU, cache_bytes=200_000)
    workload = Workload(layers, 300, "skewed")
    assert (len(layers.copies), workload.copies, workload.calls, len(workload.reference)) == (4, 2, 4, CHECKED_TOKENS)
    output = next(library.entries(workload)).call(0)
    assert workload.errors([output])[0] < 3e-3
    output[-1] = 0
    assert workload.errors([output])[0] > 0.1


@pytest.mark.parametrize("seed", range(10))
def test_sorted_pairs_fill_whole_blocks_of_their_expert(seed):
    draw = random.Random(seed)
    block, ids = draw.choice([8, 64]), [draw.choice([1, 2, 2, 2, 700]) for _ in range(draw.randint(1, 200))]
    pairs, experts = sorting.aligned(torch.tensor(ids, dtype=torch.int32), block)
    expected = []
    for expert in sorted(set(ids)):
        own = [pair for pair, chosen in enumerate(ids) if chosen == expert]
        expected += [(pair, expert) for pair in own + [len(ids)] * (-len(own) % block)]
    assert list(zip(pairs, experts.repeat(block), strict=True)) == expected


def test_flashinfer_gets_up_before_gate_and_the_live_end_of_each_tile():
    needs_vllm()
    from peers.flashinfer_peer import interleaved, tile_tables

    rows = torch.arange(128).view(1, 128, 1).expand(2, 128, 4).contiguous()
    assert interleaved(rows)[1, :, 3].tolist() == [*range(64, 96), *range(32), *range(96, 128), *range(32, 64)]
    assert interleaved(rows).is_contiguous()
    workload = SimpleNamespace(host_ids=torch.tensor([[[3, 0], [3, 5], [0, 3]]]), layers=SimpleNamespace(device=CPU))
    tables = [table.tolist() for table in tile_tables(workload, 2)[0]]
    assert tables == [[0, 3, 3, 5], [2, 4, 5, 7], [1, 4, 0, 2, 5, 6, 3, 6], [4]]


def test_an_unwritten_output_is_an_error_even_where_it_is_not_sampled():
    workload = Workload(Layers(SHAPE, "bf16", CPU), CHECKED_TOKENS, "uniform", least_calls=2)
    right = workload.reference.bfloat16()
    assert workload.errors([right, right])[0] < 2e-3
    assert math.isnan(workload.errors([right, torch.full_like(right, torch.nan)])[0])


def test_copies_are_enough_to_be_cold_and_calls_take_whole_rounds():
    layers = Layers(SHAPE, "fp8", CPU, cache_bytes=200_000)
    workload = Workload(layers, 1, "skewed")
    assert workload.distinct_bytes() == 2 * (3 * 256 * 128 + 6 * 4)
    assert (len(layers.copies) - 1) * workload.distinct_bytes() >= 4 * 200_000
    assert len({layer.down.weights.data_ptr() for layer in layers.copies}) == len(layers.copies)
    assert workload.calls >= 16
    assert workload.calls % len(layers.copies) == 0


def test_only_the_needed_files_leave_the_wheel(tmp_path):
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for name in ("model_executor/layers/fused_moe/fused_moe.py", "third_party/triton_kernels/a.py", "other.py"):
            wheel.writestr(f"vllm/{name}", name)
    fetch.VLLM.extract(tmp_path / "vllm.whl", tmp_path / "out")
    found = sorted(str(path.relative_to(tmp_path / "out")) for path in tmp_path.rglob("*.py"))
    assert found == ["fused_moe.py", "triton_kernels/a.py"]


def in_float16(workload):
    """The interpreter has no BF16."""
    workload.x = [x.half() for x in workload.x]
    if workload.layers.format == "bf16":
        projections = vars(workload.layers.copies[0]).values()
        workload.layers.copies = [Layer(*(dataclasses.replace(p, weights=p.weights.half()) for p in projections))]
    return workload


@pytest.fixture
def interpreter(monkeypatch):
    needs_vllm()
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    # Its own rounding to FP8 loses the carry into the exponent.
    def round_to_nearest(values, source, target, mode):
        if target != tl.float8e4nv:
            return convert(values, source, target, mode)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", round_to_nearest)


@pytest.mark.filterwarnings("ignore:Conversion of an array")
@pytest.mark.parametrize(("format", "limit"), [("bf16", 1e-3), ("fp8", 0.06)])
@pytest.mark.parametrize(("tokens", "unsorted"), [(1, True), (1, False), (20, False)])
def test_vllm_matches_the_reference(interpreter, format, limit, tokens, unsorted):
    from peers.vllm_peer import Pipeline, Tile

    workload = in_float16(Workload(Layers(SHAPE, format, CPU), tokens, "skewed", least_calls=2))
    pipeline = Pipeline(workload)
    first, second = Tile(8, 64, 128, 4, 4, unsorted=unsorted), Tile(16, 128, 128, 4, 3, unsorted=unsorted)
    assert error_of(lambda index: pipeline.run(first, second, index), workload) < limit


@pytest.mark.filterwarnings("ignore:Conversion of an array")
def test_vllms_whole_block_matches_the_reference(interpreter):
    from peers.vllm_peer import Pipeline, Tile

    workload = in_float16(Workload(Layers(SHAPE, "bf16", CPU), 2, "uniform", least_calls=2, scope=Scope.BLOCK))
    workload.layers.routers = [router.half() for router in workload.layers.routers]
    pipeline, tile = Pipeline(workload), Tile(8, 64, 128, 4, 4, unsorted=True)
    assert error_of(lambda index: pipeline.run(tile, tile, index), workload) < 5e-3


def test_top_k_with_a_count_of_experts_that_is_no_power_of_two(interpreter):
    from peers.glue_kernels import top_k

    logits, ids, weights = torch.randn(3, 20), torch.empty(3, 5, dtype=torch.int32), torch.empty(3, 5)
    top_k(logits, ids, weights)
    assert torch.equal(ids.long(), logits.topk(5).indices)
    torch.testing.assert_close(weights, logits.topk(5).values.softmax(1))


@pytest.mark.parametrize("many_runs", [1, 4096])
def test_the_small_kernels_in_small_and_large_programs(interpreter, monkeypatch, many_runs):
    from peers import glue_kernels

    monkeypatch.setattr(glue_kernels, "_MANY_RUNS", many_runs)
    slots, weights, out = torch.randn(16, 4, 192), torch.rand(16, 4), torch.empty(16, 192)
    glue_kernels.sum_slots(slots, out, weights)
    torch.testing.assert_close(out, (slots * weights[..., None]).sum(1))

    gate_up, codes, scales = torch.randn(8, 768), torch.empty(8, 384, dtype=torch.float8_e4m3fn), torch.empty(8, 3)
    neurons = torch.nn.functional.silu(gate_up[:, :384]) * gate_up[:, 384:]
    for kernel, source in ((glue_kernels.swiglu, gate_up), (glue_kernels.quantize, neurons)):
        kernel(source, codes.zero_(), scales.zero_())
        torch.testing.assert_close(scales, neurons.view(8, 3, 128).abs().amax(2) / 448)
        torch.testing.assert_close(codes.float() * scales.repeat_interleave(128, 1), neurons, rtol=0.07, atol=1e-4)


def test_the_sweep_holds_vllms_own_tiles_and_its_small_batch_path():
    needs_vllm()
    from peers.vllm_peer import Tile, variants

    one, many = (variants(SHAPES["qwen3-30b"], "fp8", tokens) for tokens in (1, 64))
    assert one[0] == Tile(16, 64, 128, 4, 4)
    assert Tile(16, 64, 128, 4, 4, unsorted=True) in one
    assert many[0] == Tile(16, 128, 128, 4, 3, group=32)
    assert not any(tile.unsorted for tile in many)
    assert variants(SHAPES["dsv3-tp8"], "fp8", 8192)[0] == Tile(64, 128, 128, 4, 3, group=32)


def test_routing_tables_equal_those_of_triton_kernels():
    needs_vllm()
    from peers.triton_kernels_peer import _module, routing_of

    logits = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    chosen, ids = logits.topk(2)
    with pytest.MonkeyPatch.context() as patch:  # the CPU's histc takes no integers
        patch.setattr(torch, "histc", lambda values, bins, max: values.bincount(minlength=bins))
        theirs = _module("routing").routing_torch(logits, 2, expt_indx=ids)
    ours = routing_of(ids.int(), chosen.softmax(1), 8)
    for mine, expected in zip(ours[1:], theirs[1:], strict=True):
        torch.testing.assert_close(vars(mine), vars(expected))
    torch.testing.assert_close(ours[0].gate_scal, theirs[0].gate_scal)
    torch.testing.assert_close(vars(ours[0].expt_data), vars(theirs[0].expt_data))
