"""The residual add and RMSNorm in CuTe DSL: a block holds a row's sums in registers, so each input is read once.

The new residual is on its way out before the reduction starts. The last rows are read with an evict-first hint, so that
they displace their own lines in L2 and not dirty ones.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int64, cute

HIDDEN = 7168
PACK = 8
THREADS = 448
HINTED_ROWS = 1024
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


@cute.jit
def block_sum(value: Float32) -> Float32:
    of_warp = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(THREADS // 32), 16)
    value = cute.arch.warp_reduction_sum(value)
    if cute.arch.lane_idx() == 0:
        of_warp[cute.arch.thread_idx()[0] // 32] = value
    cute.arch.sync_threads()
    return of_warp.load().reduce(cute.ReductionOp.ADD, 0.0, 0)


@cute.kernel
def add_rmsnorm(tensors: tuple[cute.Tensor, ...], eps: Float32) -> None:
    x, residual, weight, y, total = tensors
    block, _, _ = cute.arch.block_idx()
    row = (Int64(block), None)
    policy = Int64(EVICT_FIRST) if block >= x.shape[0] - HINTED_ROWS else Int64(EVICT_NORMAL)
    updates, residuals = load(share_of(x[row]), policy), load(share_of(residual[row]), policy)
    weights = load(share_of(weight))
    sums = updates.load().to(Float32) + residuals.load().to(Float32)
    store(sums, share_of(total[row]))
    squares = block_sum((sums * sums).reduce(cute.ReductionOp.ADD, 0.0, 0))
    factor = cute.math.rsqrt(squares * (1 / HIDDEN) + eps, fastmath=True)
    store(sums * factor * weights.load().to(Float32), share_of(y[row]))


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
    tensors = (x, residual, weight, y, total)
    # The bound on blocks frees the assembler to issue every load first, where it would rather save registers.
    add_rmsnorm(tensors, eps).launch(grid=(x.shape[0], 1, 1), block=(THREADS, 1, 1), min_blocks_per_mp=1, stream=stream)


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    matrix = fake(BFloat16, cute.sym_int(), HIDDEN)
    arguments = (matrix, matrix, fake(BFloat16, HIDDEN), Float32(0), matrix, matrix, cute.runtime.make_fake_stream())
    cute.compile(launch, *arguments).export_to_c(".", "add_rmsnorm_cute", "add_rmsnorm")
