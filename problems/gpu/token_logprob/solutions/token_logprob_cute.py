"""A token's log-probability in CuTe DSL: a cluster of blocks holds a row in registers, so it is read once.

Each block sends its sum to the first one's shared memory with an asynchronous store, so there is one launch and no
scratch buffer.
"""

import functools

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

VOCABULARY = 128256
PACK = 8
BLOCKS = 16  # to a row
# Up to so many tokens: a block's threads, and the packs of each, which together cover its share of the row.
PLANS = ((128, 512, 2), (2**31 - 1, 256, 4))
LOG2_E = 1.44269504
LOWEST_SHIFT = -1e30  # finite, so that a stretch of masked logits gives 0 and not NaN
EVICT_FIRST = 0x12F0000000000000  # L2's policy, as createpolicy encodes it

Mass = tuple[Float32, Float32]  # (shift, sum) stands for sum * 2^shift


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, fastmath=True)


def larger_pair(first: Int32, second: Int32) -> Int32:
    code = "max.bf16x2 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[first, second], has_side_effects=False)


def ordered(bits: Int32) -> Int32:
    """Integers that order as the floats do, for the warp's one-instruction maximum. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def warp_total(shift: Float32, total: Float32) -> Mass:
    highest = ordered(cute.arch.warp_redux_sync(ordered(shift.bitcast(Int32)), "max")).bitcast(Float32)
    return highest, cute.arch.warp_reduction_sum(total * exp2(shift - highest))


def mass_of(packs: cute.Tensor) -> Mass:
    words = cute.recast_tensor(packs, Int32)
    pairs = [words[i] for i in range(cute.size(words))]
    pair = functools.reduce(larger_pair, pairs)
    shift = cute.arch.fmax(LOWEST_SHIFT, (larger_pair(pair, pair << 16) & -65536).bitcast(Float32) * LOG2_E)
    low, high = Float32(0), Float32(0)
    for pair in pairs:
        low += exp2((pair << 16).bitcast(Float32) * LOG2_E - shift)
        high += exp2((pair & -65536).bitcast(Float32) * LOG2_E - shift)
    return shift, low + high


@cute.jit
def load(start: cute.Pointer, first: Int32, end: Constexpr, threads: Constexpr, count: Constexpr) -> cute.Tensor:
    """Packs first, first + threads and so on. Those from the end on are minus infinity."""
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), BFloat16, num_bits_per_copy=128)
    packs = cute.make_rmem_tensor((PACK, count), BFloat16)
    packs.fill(-float("inf"))
    for i in cutlass.range_constexpr(count):
        if first + i * threads < end:
            source = cute.make_tensor(start + cute.assume((first + i * threads) * PACK, PACK), PACK)
            cute.copy(atom, source, packs[None, i], cache_policy=Int64(EVICT_FIRST))
    return packs


@cute.jit
def total_of(masses: cute.Tensor) -> Mass:
    shift, total = Float32(LOWEST_SHIFT), Float32(0)
    if cute.arch.lane_idx() < masses.shape[1]:
        shift, total = masses[0, cute.arch.lane_idx()], masses[1, cute.arch.lane_idx()]
    return warp_total(shift, total)


@cute.kernel
def logprob(logits: cute.Tensor, targets: cute.Tensor, out: cute.Tensor, plan: Constexpr) -> None:
    _, threads, count = plan
    thread, _, _ = cute.arch.thread_idx()
    token, rank = Int64(cute.arch.block_idx()[0] // BLOCKS), cute.arch.block_idx()[0] % BLOCKS
    shared = cutlass.memory.SmemAllocator()
    of_warp = shared.allocate_tensor(Float32, cute.make_layout((2, threads // 32)), 8)
    of_block = shared.allocate_tensor(Float32, cute.make_layout((2, BLOCKS)), 8)
    arrivals = shared.allocate_array(Int64, 1, byte_alignment=8)

    share = VOCABULARY // (PACK * BLOCKS)
    start = logits[token, None].iterator + cute.assume(rank * (share * PACK), PACK)
    target = targets[token]
    packs = load(start, thread, share, threads, count)
    if thread == 0:
        cute.arch.mbarrier_init(arrivals, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(arrivals, BLOCKS * 8)
        cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()
    chosen = logits[token, target]
    shift, total = warp_total(*mass_of(packs))
    if thread % 32 == 0:
        of_warp[0, thread // 32], of_warp[1, thread // 32] = shift, total
    cute.arch.sync_threads()
    cute.arch.cluster_wait()  # the first block's barrier is ready
    if thread < 32:
        shift, total = total_of(of_warp)
        if thread == 0:
            message = (shift.bitcast(Int32), total.bitcast(Int32))
            cute.arch.store_async_dsmem(of_block[None, rank].iterator, message, arrivals, 0)
        if rank == 0:
            cute.arch.mbarrier_wait(arrivals, 0)
            shift, total = total_of(of_block)
            if thread == 0:
                out[token] = Float32(chosen) - (shift + cute.math.log2(total, fastmath=True)) * (1 / LOG2_E)


@cute.jit
def launch(logits: cute.Tensor, targets: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
    tokens = logits.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        most, threads, _ = PLANS[i]
        if tokens > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and tokens <= most:
            logprob(logits, targets, out, PLANS[i]).launch(
                grid=(tokens * BLOCKS, 1, 1),
                block=(threads, 1, 1),
                cluster=(BLOCKS, 1, 1),
                min_blocks_per_mp=1,
                stream=stream,
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    rows = cute.sym_int()
    arguments = (fake(BFloat16, rows, VOCABULARY), fake(Int64, rows), fake(Float32, rows))
    compiled = cute.compile(launch, *arguments, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "token_logprob_cute", "token_logprob")
