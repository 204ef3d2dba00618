"""Paged decode in CuTe DSL, with no staging. A cluster takes one key head of one sequence, 16 keys to a warp's step.

A dot product does not care about the order of its terms, so 16-byte loads from the pages feed the tensor cores as they
are. They have an evict-first hint, so that they displace their own lines in L2 and not dirty ones. The warps' sums meet
in shared memory, and the blocks' in the first block's.

The tensors of BF16 are seen as words of two.
"""

import functools
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

KEY_HEADS, GROUP, HEAD_WORDS = 8, 4, 64
STEP = 16
NO_SCORE = -1e30  # finite, so that a query with no key gives no NaN
MASKED = -float("inf")
LOG2_E = 1.44269504
EVICT_FIRST = 0x12F0000000000000  # L2's policy, as createpolicy encodes it
WARPS_AT_ONCE = 12  # on a multiprocessor, as their registers allow


class Plan(NamedTuple):
    warps: int
    splits: int  # blocks in a cluster
    fetch_ahead: bool = False  # a warp asks L2 for its second and third steps at once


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


def stream(pieces: cute.Tensor, registers: cute.Tensor) -> None:
    atom = cute.make_copy_atom(
        cute.nvgpu.CopyG2ROp(),
        Int32,
        num_bits_per_copy=128,
        l1c_evict_priority=cute.nvgpu.CacheEvictionPriority.NO_ALLOCATE,
        l2_prefetch_size=cute.nvgpu.L2PrefetchSize.SIZE_256B,
    )
    cute.copy(atom, pieces, registers, cache_policy=Int64(EVICT_FIRST))


def load_keys(cache: cute.Tensor, pages: Int32, lane: Int32, keys: cute.Tensor) -> None:
    for i in range(2):
        page = Int64(cute.arch.shuffle_sync(pages, 8 * i + lane // 4))
        stream(pieces_of(cache[page, None], lane % 4, 4), keys[None, None, i])


def load_values(cache: cute.Tensor, pages: Int32, lane: Int32, values: cute.Tensor) -> None:
    for i in range(4):
        page = Int64(cute.arch.shuffle_sync(pages, i // 2 * 8 + 2 * (lane % 4) + i % 2))
        stream(pieces_of(cache[page, None], lane // 4, 2), values[None, None, i])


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


def add_values(sums: cute.Tensor, values: cute.Tensor, weights: list[Float32], shrink: Float32, lane: Int32) -> None:
    """v^T p^T, with a head to a column."""
    shrinks = [cute.arch.shuffle_sync(shrink, 8 * (lane % 4) + 4 * j) for j in range(2)]
    b = [pack(*weights[:2]), pack(*weights[2:])]
    for i in range(8):
        words = [values[i % 4, i // 4, key] for key in range(4)]
        a = [Int32(cute.arch.prmt(*words[j : j + 2], halves)) for j in (0, 2) for halves in (0x5410, 0x7632)]
        for j, value in enumerate(multiply(a, b, [sums[j, i] * shrinks[j % 2] for j in range(4)])):
            sums[j, i] = value


@cute.jit
def attend(
    tensors: tuple[cute.Tensor, ...], first: Int32, end: Int32, scale: Float32, plan: Constexpr, partial: cute.Tensor
) -> None:
    """One warp's share of the keys, unnormalised."""
    query, k, v, pages = tensors
    lane = cute.arch.thread_idx()[0] % 32
    stride = plan.warps * plan.splits * STEP
    q, keys = cute.make_rmem_tensor((4, 4), Int32), cute.make_rmem_tensor((4, 4, 2), Int32)
    values, sums = cute.make_rmem_tensor((4, 2, 4), Int32), cute.make_rmem_tensor((4, 8), Float32)
    sums.fill(0.0)
    top, total = Float32(NO_SCORE), Float32(0)
    if first < end:
        # Past the end the last key is read again, and masked.
        ahead = [pages[cutlass.min(first + i * stride + lane % STEP, end - 1)] for i in range(3)]
        cute.autovec_copy(pieces_of(query[lane // 4 % GROUP, None], lane % 4, 4), q)
        load_keys(k, ahead[0], lane, keys)
        load_values(v, ahead[0], lane, values)
        for i in cutlass.range_constexpr(1, 3 if plan.fetch_ahead else 1):
            if first + i * stride < end:
                cute.arch.prefetch(k[Int64(ahead[i]), None].iterator + lane // STEP * 32, cache_level="L2")
                cute.arch.prefetch(v[Int64(ahead[i]), None].iterator + lane // STEP * 32, cache_level="L2")
        upcoming = ahead[1]
        for key in cutlass.range(first, end, stride, unroll=1):
            following = upcoming
            upcoming = pages[cutlass.min(key + 2 * stride + lane % STEP, end - 1)]
            raw = scores_of(q, keys)
            if key + stride < end:
                load_keys(k, following, lane, keys)
            left = end - key - 2 * (lane % 4)
            scores = [
                Float32(cutlass.select_(i // 2 * 8 + i % 2 < left, raw[i] * scale, Float32(MASKED))) for i in range(4)
            ]
            high = cute.arch.fmax(cute.arch.fmax(scores[0], scores[1]), cute.arch.fmax(scores[2], scores[3]))
            high = cute.arch.fmax(top, cute.arch.warp_reduction(high, cute.arch.fmax, threads_in_group=4))
            shrink, weights = exp2(top - high), [exp2(scores[i] - high) for i in range(4)]
            top, total = high, total * shrink + (weights[0] + weights[1]) + (weights[2] + weights[3])
            add_values(sums, values, weights, shrink, lane)
            if key + stride < end:
                load_values(v, following, lane, values)
    total = cute.arch.warp_reduction_sum(total, threads_in_group=4)
    if lane % 4 == 0 and lane < 4 * GROUP:
        partial[0, 32, lane // 4], partial[1, 32, lane // 4] = top, total
    if lane % 4 < 2:
        for i in cutlass.range_constexpr(0, 8, 2):
            for j in cutlass.range_constexpr(2):
                four = cute.make_rmem_tensor(4, Float32)
                four[0], four[1], four[2], four[3] = sums[j, i], sums[2 + j, i], sums[j, i + 1], sums[2 + j, i + 1]
                quad = i // 4 * 16 + 2 * (lane // 4) + i // 2 % 2
                cute.autovec_copy(four, partial[None, quad, 2 * (lane % 4) + j])


def merge(partials: cute.Tensor, head: Int32, lane: Int32) -> tuple[cute.TensorSSA, Float32, Float32]:
    """Four dimensions of one head's sums, its top score and its sum of weights."""
    parts = [partials[None, None, head, i] for i in range(partials.shape[3])]
    weights = [part[None, 32].load() for part in parts]
    top = functools.reduce(cute.arch.fmax, [weight[0] for weight in weights])
    shares = [exp2(weight[0] - top) for weight in weights]
    sums = [part[None, lane].load() * share for part, share in zip(parts, shares, strict=True)]
    totals = [weight[1] * share for weight, share in zip(weights, shares, strict=True)]
    return sum(sums[1:], sums[0]), top, sum(totals[1:], totals[0])


def partials_of(shared: cutlass.memory.SmemAllocator, count: int) -> cute.Tensor:
    """For each query head, 32 quads of sums, and then one with the top score and the sum of weights."""
    return shared.allocate_tensor(Float32, cute.make_layout((4, 33, GROUP, count)), 16)


def write(tensors: tuple[cute.Tensor, ...], lane: Int32, sums: cute.TensorSSA, top: Float32, total: Float32) -> None:
    output, lse = tensors
    inverse = Float32(cutlass.select_(total > 0, cute.arch.rcp_approx(total), Float32(0)))
    words = cute.make_rmem_tensor(2, Int32)
    words[0], words[1] = pack(sums[0] * inverse, sums[1] * inverse), pack(sums[2] * inverse, sums[3] * inverse)
    cute.autovec_copy(words, cute.local_tile(output, (2,), (lane,)))
    lse[0] = top + cute.math.log2(total, fastmath=True)  # the same in every lane


@cute.kernel
def decode(tensors: tuple[cute.Tensor, ...], scale: Float32, plan: Constexpr) -> None:
    q, k, v, starts, pages, output, lse = tensors
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp, lane = cute.arch.make_warp_uniform(thread // 32), thread % 32
    split, head, sequence = block % plan.splits, block // plan.splits % KEY_HEADS, block // (plan.splits * KEY_HEADS)
    shared = cutlass.memory.SmemAllocator()
    of_warps, of_blocks = partials_of(shared, plan.warps), partials_of(shared, plan.splits)
    arrivals = shared.allocate_array(Int64, 1, byte_alignment=8)
    # The page numbers can be on their way to L2 before the offsets say who needs which.
    if thread == 32 and block * 32 < pages.shape[0]:
        cute.arch.prefetch(pages.iterator + block * 32, cache_level="L2")
    start, end = Int32(0), Int32(pages.shape[0])
    if q.shape[0] > 1:
        start, end = starts[sequence], starts[sequence + 1]
    if cutlass.const_expr(plan.splits > 1):
        if thread == 0 and split == 0:
            cute.arch.mbarrier_init(arrivals, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(arrivals, plan.splits * GROUP * (32 * 16 + 8))
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()
        cute.arch.cluster_arrive_relaxed()

    first = cute.arch.make_warp_uniform(start + (warp * plan.splits + split) * STEP)
    own = (q[Int64(sequence), head, None, None], k[None, head, None], v[None, head, None], pages)
    attend(own, first, cute.arch.make_warp_uniform(end), scale, plan, of_warps[None, None, None, warp])
    cute.arch.sync_threads()
    if cutlass.const_expr(plan.splits > 1):
        cute.arch.cluster_wait()  # the first block's barrier is ready
    if warp < GROUP:
        row = (output[Int64(sequence), head, warp, None], lse[Int64(sequence), head, warp, None])
        sums, top, total = merge(of_warps, warp, lane)
        if cutlass.const_expr(plan.splits == 1):
            write(row, lane, sums, top, total)
        else:
            message = tuple([sums[i].bitcast(Int32) for i in range(4)])
            cute.arch.store_async_dsmem(of_blocks[None, lane, warp, split].iterator, message, arrivals, 0)
            if lane == 0:
                weights = (top.bitcast(Int32), total.bitcast(Int32))
                cute.arch.store_async_dsmem(of_blocks[None, 32, warp, split].iterator, weights, arrivals, 0)
            if split == 0:
                cute.arch.mbarrier_wait(arrivals, 0)
                write(row, lane, *merge(of_blocks, warp, lane))


@cute.jit
def launch_with(tensors: tuple[cute.Tensor, ...], scale: Float32, stream: CUstream, plan: Constexpr) -> None:
    decode(tensors, scale * LOG2_E, plan).launch(
        grid=(tensors[0].shape[0] * KEY_HEADS * plan.splits, 1, 1),
        block=(32 * plan.warps, 1, 1),
        cluster=(plan.splits, 1, 1) if cutlass.const_expr(plan.splits > 1) else None,
        min_blocks_per_mp=WARPS_AT_ONCE // plan.warps,
        stream=stream,
    )


@cute.jit
def launch(
    q: cute.Tensor,
    k: cute.Tensor,
    v: cute.Tensor,
    starts: cute.Tensor,
    pages: cute.Tensor,
    scale: Float32,
    output: cute.Tensor,
    lse: cute.Tensor,
    stream: CUstream,
) -> None:
    call = ((q, k, v, starts, pages, output, lse), scale, stream)
    batch, keys = q.shape[0], pages.shape[0]
    # Long sequences are split for balance. Short ones only while all blocks fit at once: each costs time to start.
    if batch == 1 and keys > 512:
        launch_with(*call, Plan(12, 8))
    elif batch <= 5:
        launch_with(*call, Plan(4, 8))
    elif keys > 256 * batch:
        launch_with(*call, Plan(4, 4))
    elif batch <= 16:
        launch_with(*call, Plan(4, 3, fetch_ahead=True))
    elif keys <= 4096:  # with more, the memory is busy anyway
        launch_with(*call, Plan(6, 2, fetch_ahead=True))
    else:
        launch_with(*call, Plan(6, 2))


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    heads = fake(Int32, cute.sym_int(), KEY_HEADS, GROUP, HEAD_WORDS)
    cache = fake(Int32, cute.sym_int(), KEY_HEADS, HEAD_WORDS)
    inputs = (heads, cache, cache, fake(Int32, cute.sym_int()), fake(Int32, cute.sym_int()), Float32(0))
    outputs = (heads, fake(Float32, cute.sym_int(), KEY_HEADS, GROUP, 1))
    compiled = cute.compile(launch, *inputs, *outputs, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "paged_decode_cute", "paged_decode")
