"""The residual add and RMSNorm in CuTe DSL: a block holds a row's sums in registers, so each input is read once.

The new residual is on its way out before the reduction starts. Few rows get more threads each, which shortens their
latency. The last rows are read with an evict-first hint, so they displace their own lines in L2 and not dirty ones.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, cute

HIDDEN = 7168
PACK = 8
PLANS = ((32, 448), (2**31 - 1, 224))  # up to so many rows: a block's threads
HINTED_ROWS = 512
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's policies, as createpolicy encodes them


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def store(values: cute.TensorSSA, packs: cute.Tensor) -> None:
    registers = cute.make_fragment_like(packs)
    registers.store(values.to(packs.element_type))
    cute.autovec_copy(registers, packs)


def share_of(row: cute.Tensor, threads: int) -> cute.Tensor:
    """This thread's packs of a row, such that a warp's are contiguous."""
    packs = cute.make_layout((PACK, threads, HIDDEN // (PACK * threads)))
    return cute.composition(row, packs)[None, cute.arch.thread_idx()[0], None]


def tree_sum(values: list[Float32]) -> Float32:
    half = len(values) // 2
    return tree_sum(values[:half]) + tree_sum(values[half:]) if half else values[0]


@cute.jit
def sum_of_squares(values: cute.TensorSSA, threads: Constexpr) -> Float32:
    """Over the block. Short chains of additions, since a call with few rows is all latency."""
    of_warp = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(threads // 32), 16)
    chains = [Float32(0)] * 4
    for i in cutlass.range_constexpr(HIDDEN // threads):
        chains[i % 4] += values[i] * values[i]
    total = cute.arch.warp_reduction_sum(tree_sum(chains))
    of_warp[cute.arch.thread_idx()[0] // 32] = total  # the same in every lane
    cute.arch.sync_threads()
    totals = of_warp.load()
    return tree_sum([totals[i] for i in range(threads // 32)])


@cute.kernel
def add_rmsnorm(tensors: tuple[cute.Tensor, ...], eps: Float32, threads: Constexpr) -> None:
    x, residual, weight, y, total = tensors
    block, _, _ = cute.arch.block_idx()
    row = (Int64(block), None)
    policy = Int64(EVICT_FIRST) if block >= x.shape[0] - HINTED_ROWS else Int64(EVICT_NORMAL)
    updates, residuals = load(share_of(x[row], threads), policy), load(share_of(residual[row], threads), policy)
    weights = load(share_of(weight, threads))
    sums = updates.load().to(Float32) + residuals.load().to(Float32)
    store(sums, share_of(total[row], threads))
    factor = cute.math.rsqrt(sum_of_squares(sums, threads) * (1 / HIDDEN) + eps, fastmath=True)
    store(sums * weights.load().to(Float32) * factor, share_of(y[row], threads))


@cute.jit
def launch(
    x: cute.Tensor,
    residual: cute.Tensor,
    weight: cute.Tensor,
    eps: Float32,
    y: cute.Tensor,
    total: cute.Tensor,
    stream: CUstream,
) -> None:
    rows = x.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        if rows > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and rows <= PLANS[i][0]:
            # The bound on blocks frees the assembler to issue every load first, where it would rather save registers.
            add_rmsnorm((x, residual, weight, y, total), eps, PLANS[i][1]).launch(
                grid=(rows, 1, 1), block=(PLANS[i][1], 1, 1), min_blocks_per_mp=1, stream=stream
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    matrix = fake(BFloat16, cute.sym_int(), HIDDEN)
    arguments = (matrix, matrix, fake(BFloat16, HIDDEN), Float32(0), matrix, matrix, cute.runtime.make_fake_stream())
    cute.compile(launch, *arguments).export_to_c(".", "add_rmsnorm_cute", "add_rmsnorm")
