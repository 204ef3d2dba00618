"""Prefill in CuTe DSL where most queries see no key, so that nearly all the output is zeros. Blocks are of two kinds.

Every query that sees a key has a last key of its own, so the first blocks are numbered by key, and read their page
numbers without waiting for the offsets. A warp takes one key head's queries at a few last keys, and goes backwards from
there, with 16-byte loads that feed the tensor cores as they are. The other blocks write zeros over the remaining rows.

The tensors of BF16 are seen as words of two.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

KEY_HEADS, GROUP, HEAD_WORDS = 8, 4, 64
TOKEN_WORDS = KEY_HEADS * GROUP * HEAD_WORDS
WARPS = 4
STEP = 16
NO_SCORE = -1e30  # finite, so that a step with every key masked gives no NaN
MASKED = -float("inf")
LOG2_E = 1.44269504


class Plan(NamedTuple):
    pairs: int  # of queries in a warp. With its four heads, a pair fills the tensor cores' eight columns
    cleared: int  # tokens that a block clears


class Sequence(NamedTuple):
    q_start: Int32
    q_end: Int32
    kv_start: Int32
    kv_end: Int32


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def pure(code: str, outputs: list[type[cutlass.Numeric]], *inputs: cutlass.Numeric) -> cutlass.Numeric:
    return cute.arch.inline_ptx(code, write_only_types=outputs, read_only_args=list(inputs), has_side_effects=False)


def multiply(a: list[Int32], b: list[Int32], sums: list[Float32]) -> list[Float32]:
    code = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {{$w0}, {$w1}, {$w2}, {$w3}}, "
        "{{$r0}, {$r1}, {$r2}, {$r3}}, {{$r4}, {$r5}}, {{$r6}, {$r7}, {$r8}, {$r9}};"
    )
    return list(pure(code, [Float32] * 4, *a, *b, *sums))


def pack(low: Float32, high: Float32) -> Int32:
    return pure("cvt.rn.bf16x2.f32 {$w0}, {$r1}, {$r0};", [Int32], low, high)


def pieces_of(head: cute.Tensor, first: Int32, count: int) -> cute.Tensor:
    """So many of a head's 16 pieces of 16 bytes, evenly spaced."""
    layout = cute.make_layout((4, count), stride=(1, HEAD_WORDS // count))
    return cute.make_tensor(head.iterator + cute.assume(first * 4, 4), layout)


def pick(condition: cutlass.Boolean, yes: cutlass.Numeric, no: cutlass.Numeric) -> cutlass.Numeric:
    return type(yes)(cutlass.select_(condition, yes, no))


@cute.jit
def sequence_at(tensors: tuple[cute.Tensor, ...], index: Int32) -> Sequence:
    """Empty past the last one. A lone sequence needs no loads."""
    q, _, _, q_starts, kv_starts, pages, _, _ = tensors
    batch = q_starts.shape[0] - 1
    q_start, q_end = Int32(0), pick(index == 0, Int32(q.shape[0]), Int32(0))
    kv_start, kv_end = Int32(0), pick(index == 0, Int32(pages.shape[0]), Int32(0))
    if batch > 1:
        this, following = cutlass.min(index, batch), cutlass.min(index + 1, batch)
        q_start, q_end, kv_start, kv_end = q_starts[this], q_starts[following], kv_starts[this], kv_starts[following]
    return Sequence(q_start, q_end, kv_start, kv_end)


@cute.jit
def queries_of(tensors: tuple[cute.Tensor, ...], top_key: Int32, count: Constexpr) -> tuple[list[Int32], list[Int32]]:
    """For the last keys from top_key downwards: the query's token or -1, and its first key."""
    tokens, firsts = cute.make_rmem_tensor(count, Int32), cute.make_rmem_tensor(count, Int32)
    tokens.fill(-1)
    firsts.fill(top_key + 1)
    for first in cutlass.range(0, tensors[3].shape[0] - 1, 64, unroll=1):
        for half in cutlass.range_constexpr(2):
            q_start, q_end, kv_start, kv_end = sequence_at(tensors, first + 32 * half + cute.arch.lane_idx())
            for i in cutlass.range_constexpr(count):
                key = top_key - i
                token = q_end - (kv_end - key)
                found = (kv_start <= key) & (key < kv_end) & (token >= q_start)
                tokens[i], firsts[i] = pick(found, token, tokens[i]), pick(found, kv_start, firsts[i])
    redux = cute.arch.warp_redux_sync
    return [redux(tokens[i], "max") for i in range(count)], [redux(firsts[i], "min") for i in range(count)]


def load_keys(cache: cute.Tensor, pages: Int32, last: Int32, lane: Int32, keys: cute.Tensor) -> None:
    """Past the last place of the step, that one is read again."""
    for i in range(2):
        page = Int64(cute.arch.shuffle_sync(pages, cutlass.min(8 * i + lane // 4, last)))
        cute.autovec_copy(pieces_of(cache[page, None], lane % 4, 4), keys[None, None, i])


def load_values(cache: cute.Tensor, pages: Int32, last: Int32, lane: Int32, values: cute.Tensor) -> None:
    for i in range(4):
        page = Int64(cute.arch.shuffle_sync(pages, cutlass.min(i // 2 * 8 + 2 * (lane % 4) + i % 2, last)))
        cute.autovec_copy(pieces_of(cache[page, None], lane // 4, 2), values[None, None, i])


def scores_of(q: cute.Tensor, keys: cute.Tensor) -> list[Float32]:
    """q k^T, with a head to a row. A piece of q fills both halves of the rows, for the two halves of a key's piece."""
    scores = []
    for i in range(2):
        upper = lower = [Float32(0)] * 4
        for j in range(4):
            a = [q[word, j] for word in (0, 2, 1, 3)]
            upper = multiply(a, [keys[0, j, i], keys[1, j, i]], upper)
            lower = multiply(a, [keys[2, j, i], keys[3, j, i]], lower)
        scores += [upper[0] + lower[2], upper[1] + lower[3]]
    return scores


def by_column(of_row: Float32, lane: Int32) -> list[Float32]:
    """A head is a row of the scores, and a column of the sums."""
    return [cute.arch.shuffle_sync(of_row, 8 * (lane % 4) + 4 * j) for j in range(2)]


def add_step(state: tuple[cute.Tensor, ...], scores: list[Float32], values: cute.Tensor, lane: Int32) -> None:
    """Adds v^T p^T to a pair's sums, and moves them to the new top score."""
    sums, mass = state
    high = cute.arch.fmax(cute.arch.fmax(scores[0], scores[1]), cute.arch.fmax(scores[2], scores[3]))
    high = cute.arch.fmax(mass[0], cute.arch.warp_reduction(high, cute.arch.fmax, threads_in_group=4))
    shrink, weights = exp2(mass[0] - high), [exp2(score - high) for score in scores]
    mass[0], mass[1] = high, mass[1] * shrink + (weights[0] + weights[1]) + (weights[2] + weights[3])
    shrinks, b = by_column(shrink, lane), [pack(*weights[:2]), pack(*weights[2:])]
    for i in range(8):
        words = [values[i % 4, i // 4, key] for key in range(4)]
        a = [Int32(cute.arch.prmt(*words[j : j + 2], halves)) for j in (0, 2) for halves in (0x5410, 0x7632)]
        for j, value in enumerate(multiply(a, b, [sums[j, i] * shrinks[j % 2] for j in range(4)])):
            sums[j, i] = value


@cute.jit
def write(tensors: tuple[cute.Tensor, ...], state: tuple[cute.Tensor, ...], tokens: list[Int32], head: Int32) -> None:
    (output, lse), (sums, mass), lane = tensors[-2:], state, cute.arch.lane_idx()
    total = cute.arch.warp_reduction_sum(mass[1], threads_in_group=4)
    inverses = by_column(cute.arch.rcp_approx(total), lane)
    token = Int64(pick(lane % 4 < 2, *tokens))
    if token >= 0:
        for j in cutlass.range_constexpr(2):
            words = cute.make_rmem_tensor((4, 2), Int32)
            for i in cutlass.range_constexpr(8):
                words[i] = pack(sums[j, i] * inverses[j], sums[2 + j, i] * inverses[j])
            cute.autovec_copy(words, pieces_of(output[token, head, 2 * (lane % 2) + j, None], lane // 4, 2))
    token = Int64(pick(lane < 16, *tokens))
    if token >= 0 and lane % 4 == 0:
        lse[token, head, lane // 4 % GROUP] = mass[0] + cute.math.log2(total, fastmath=True)


@cute.jit
def attend(tensors: tuple[cute.Tensor, ...], top_key: Int32, head: Int32, scale: Float32, pairs: Constexpr) -> None:
    query, k, v, _, _, pages, _, _ = tensors
    lane = cute.arch.lane_idx()
    upcoming = pages[cutlass.max(top_key - lane % STEP, 0)]
    tokens, firsts = queries_of(tensors, top_key, 2 * pairs)
    first = cutlass.min(firsts)
    if first <= top_key:
        q, keys = cute.make_rmem_tensor((4, 4, pairs), Int32), cute.make_rmem_tensor((4, 4, 2), Int32)
        values, sums = cute.make_rmem_tensor((4, 2, 4), Int32), cute.make_rmem_tensor((4, 8, pairs), Float32)
        mass = cute.make_rmem_tensor((2, pairs), Float32)  # the top score, and the sum of weights
        states = [(sums[None, None, i], mass[None, i]) for i in range(pairs)]
        sums.fill(0.0)
        for i in cutlass.range_constexpr(pairs):
            mass[0, i], mass[1, i] = Float32(NO_SCORE), Float32(0)
            token = Int64(cutlass.max(pick(lane < 16, *tokens[2 * i : 2 * i + 2]), 0))
            cute.autovec_copy(pieces_of(query[token, head, lane // 4 % GROUP, None], lane % 4, 4), q[None, None, i])
        load_keys(k[None, head, None], upcoming, top_key - first, lane, keys)
        load_values(v[None, head, None], upcoming, top_key - first, lane, values)
        upcoming = pages[cutlass.max(top_key - STEP - lane % STEP, 0)]
        for back in cutlass.range(0, top_key + 1 - first, STEP, unroll=1):
            key, following = top_key - back, upcoming
            upcoming = pages[cutlass.max(key - 2 * STEP - lane % STEP, 0)]
            raw = [scores_of(q[None, None, i], keys) for i in range(pairs)]
            if key - STEP >= first:
                load_keys(k[None, head, None], following, key - STEP - first, lane, keys)
            own = [key - 2 * (lane % 4) - (j // 2 * 8 + j % 2) for j in range(4)]
            for i in cutlass.range_constexpr(pairs):
                low, high = pick(lane < 16, *firsts[2 * i : 2 * i + 2]), top_key - 2 * i - lane // 16
                seen = [(low <= own[j]) & (own[j] <= high) for j in range(4)]
                scores = [pick(seen[j], raw[i][j] * scale, Float32(MASKED)) for j in range(4)]
                add_step(states[i], scores, values, lane)
            if key - STEP >= first:
                load_values(v[None, head, None], following, key - STEP - first, lane, values)
        for i in cutlass.range_constexpr(pairs):
            write(tensors, states[i], tokens[2 * i : 2 * i + 2], head)


def bits_below(token: Int32, first: Int32, count: int) -> Int32:
    return (Int32(1) << cutlass.max(0, cutlass.min(token - first, count))) - 1


@cute.jit
def clear(tensors: tuple[cute.Tensor, ...], first: Int32, plan: Constexpr) -> None:
    (output, lse), thread, threads = tensors[-2:], cute.arch.thread_idx()[0], 32 * WARPS
    blind = Int32(0)  # a bit for each token that sees no key
    for index in cutlass.range(0, tensors[3].shape[0] - 1, 64, unroll=1):
        for half in cutlass.range_constexpr(2):
            q_start, q_end, kv_start, kv_end = sequence_at(tensors, index + 32 * half + cute.arch.lane_idx())
            sighted = q_end - (kv_end - kv_start)
            blind |= bits_below(sighted, first, plan.cleared) & ~bits_below(q_start, first, plan.cleared)
    blind = cute.arch.warp_redux_sync(blind, "or")
    layout = cute.make_layout((4, TOKEN_WORDS // (4 * threads)), stride=(1, 4 * threads))
    zeros = cute.make_rmem_tensor(layout.shape, Int32)
    zeros.fill(0)
    for i in cutlass.range(plan.cleared, unroll=1):
        if blind >> i & 1 != 0:
            token = (Int64(first + i), None, None)
            start = output[(*token, None)].iterator + cute.assume(4 * thread, 4)
            cute.autovec_copy(zeros, cute.make_tensor(start, layout))
            if thread < KEY_HEADS * GROUP:
                cute.make_tensor(lse[token].iterator + thread, 1)[0] = Float32(MASKED)


@cute.kernel
def prefill(tensors: tuple[cute.Tensor, ...], scale: Float32, attending: Int32, plan: Constexpr) -> None:
    block, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] // 32)
    if block >= attending:
        clear(tensors, (block - attending) * plan.cleared, plan)
    else:
        # A block's warps are neighbours on one head, so they find each other's keys in L1.
        top_key = tensors[5].shape[0] - 1 - (block // KEY_HEADS * WARPS + warp) * 2 * plan.pairs
        attend(tensors, top_key, block % KEY_HEADS, scale, plan.pairs)


@cute.jit
def launch_with(tensors: tuple[cute.Tensor, ...], scale: Float32, stream: CUstream, plan: Constexpr) -> None:
    attending = KEY_HEADS * cute.ceil_div(tensors[5].shape[0], 2 * plan.pairs * WARPS)
    blocks = attending + cute.ceil_div(tensors[0].shape[0], plan.cleared)
    prefill(tensors, scale * LOG2_E, attending, plan).launch(
        grid=(blocks, 1, 1), block=(32 * WARPS, 1, 1), min_blocks_per_mp=1, stream=stream
    )


@cute.jit
def launch(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    q_starts: cute.Tensor,
    kv_starts: cute.Tensor,
    pages: cute.Tensor,
    scale: Float32,
    output: cute.Tensor,
    lse: cute.Tensor,
    stream: CUstream,
) -> None:
    call = ((q, k, v, q_starts, kv_starts, pages, output, lse), scale, stream)
    if pages.shape[0] > 256:  # long enough for more queries to gain from sharing their loads
        launch_with(*call, Plan(2, 8))
    elif q.shape[0] <= 1024:  # all latency, and each block costs time to start
        launch_with(*call, Plan(1, 8))
    else:
        launch_with(*call, Plan(1, 2))


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    heads = fake(Int32, cute.sym_int(), KEY_HEADS, GROUP, HEAD_WORDS)
    cache, numbers = fake(Int32, cute.sym_int(), KEY_HEADS, HEAD_WORDS), fake(Int32, cute.sym_int())
    inputs = (heads, cache, cache, numbers, numbers, fake(Int32, cute.sym_int()), Float32(0))
    outputs = (heads, fake(Float32, cute.sym_int(), KEY_HEADS, GROUP))
    compiled = cute.compile(launch, *inputs, *outputs, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "paged_prefill_public_cute", "prefill")
