"""RMSNorm in CuTe DSL: a block holds a row in registers, so it is read once.

The last rows are read with an evict-first hint, so that they displace their own lines in L2 and not dirty ones.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int64, cute

HIDDEN = 4096
PACK = 8
THREADS = 256
HINTED_ROWS = 8192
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


def share_of(row: cute.Tensor) -> cute.Tensor:
    """This thread's packs of a row, such that a warp's are contiguous."""
    packs = cute.make_layout((PACK, THREADS, HIDDEN // (PACK * THREADS)))
    return cute.composition(row, packs)[None, cute.arch.thread_idx()[0], None]


def tree_sum(values: list[Float32]) -> Float32:
    half = len(values) // 2
    return tree_sum(values[:half]) + tree_sum(values[half:]) if half else values[0]


@cute.jit
def sum_of_squares(values: cute.TensorSSA) -> Float32:
    """Over the block. Short chains of additions, since a call with few rows is all latency."""
    of_warp = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(THREADS // 32), 16)
    chains = [Float32(0)] * 4
    for i in cutlass.range_constexpr(HIDDEN // THREADS):
        chains[i % 4] += values[i] * values[i]
    total = cute.arch.warp_reduction_sum(tree_sum(chains))
    of_warp[cute.arch.thread_idx()[0] // 32] = total  # the same in every lane
    cute.arch.sync_threads()
    totals = of_warp.load()
    return tree_sum([totals[i] for i in range(THREADS // 32)])


@cute.kernel
def rmsnorm(x: cute.Tensor, weight: cute.Tensor, eps: Float32, y: cute.Tensor) -> None:
    block, _, _ = cute.arch.block_idx()
    row = (Int64(block), None)
    policy = Int64(EVICT_FIRST) if block >= x.shape[0] - HINTED_ROWS else Int64(EVICT_NORMAL)
    packs = load(share_of(x[row]), policy)
    weights = load(share_of(weight))
    values = packs.load().to(Float32)
    factor = cute.math.rsqrt(sum_of_squares(values) * (1 / HIDDEN) + eps, fastmath=True)
    store(values * weights.load().to(Float32) * factor, share_of(y[row]))


@cute.jit
def launch(x: cute.Tensor, weight: cute.Tensor, eps: Float32, y: cute.Tensor, stream: CUstream) -> None:
    # The bound on blocks frees the assembler to issue every load first, where it would rather save registers.
    rmsnorm(x, weight, eps, y).launch(
        grid=(x.shape[0], 1, 1), block=(THREADS, 1, 1), min_blocks_per_mp=1, stream=stream
    )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    matrix = fake(BFloat16, cute.sym_int(), HIDDEN)
    arguments = (matrix, fake(BFloat16, HIDDEN), Float32(0), matrix, cute.runtime.make_fake_stream())
    cute.compile(launch, *arguments).export_to_c(".", "rmsnorm_cute", "rmsnorm")
