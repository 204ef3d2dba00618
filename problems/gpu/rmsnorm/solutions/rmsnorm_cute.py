"""RMSNorm in CuTe DSL: a block holds a row in registers, and reads it once with an evict-first hint.

The judge's compiler runs this file, and rmsnorm_cute.cpp calls what it exports.
"""

import cutlass
from cutlass import cute

HIDDEN = 4096
THREADS = 256
PACK = 8
PACKS = HIDDEN // (THREADS * PACK)
WARPS = THREADS // 32


def load(packs: cute.Tensor, mode: cute.nvgpu.LoadCacheMode) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128, load_cache_mode=mode)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers)
    return registers


def share_of(row: cute.Tensor, thread: cutlass.Int32) -> cute.Tensor:
    """A thread's (PACK, PACKS) elements, such that a warp's packs are contiguous."""
    return cute.composition(row, cute.make_layout((PACK, THREADS, PACKS)))[None, thread, None]


@cute.jit
def block_sum(value: cutlass.Float32, thread: cutlass.Int32) -> cutlass.Float32:
    of_warp = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Float32, cute.make_layout(WARPS), 16)
    value = cute.arch.warp_reduction_sum(value)
    if thread % 32 == 0:
        of_warp[thread // 32] = value
    cute.arch.sync_threads()
    return of_warp.load().reduce(cute.ReductionOp.ADD, 0.0, 0)


@cute.kernel
def rmsnorm(x: cute.Tensor, weight: cute.Tensor, eps: cutlass.Float32, y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    block, _, _ = cute.arch.block_idx()
    row = (cutlass.Int64(block), None)
    packs = load(share_of(x[row], thread), cute.nvgpu.LoadCacheMode.STREAMING)
    weights = load(share_of(weight, thread), cute.nvgpu.LoadCacheMode.ALWAYS)
    values = packs.load().to(cutlass.Float32)
    squares = block_sum((values * values).reduce(cute.ReductionOp.ADD, 0.0, 0), thread)
    factor = cute.math.rsqrt(squares * (1 / HIDDEN) + eps, fastmath=True)
    packs.store((values * factor * weights.load().to(cutlass.Float32)).to(y.element_type))
    cute.autovec_copy(packs, share_of(y[row], thread))


@cute.jit
def launch(x: cute.Tensor, weight: cute.Tensor, eps: cutlass.Float32, y: cute.Tensor) -> None:
    rmsnorm(x, weight, eps, y).launch(grid=(x.shape[0], 1, 1), block=(THREADS, 1, 1), min_blocks_per_mp=1)


if __name__ == "__main__":
    fake = cute.runtime.make_fake_compact_tensor
    matrix = fake(cutlass.BFloat16, (cute.sym_int(), HIDDEN), stride_order=(1, 0), assumed_align=16)
    vector = fake(cutlass.BFloat16, (HIDDEN,), assumed_align=16)
    cute.compile(launch, matrix, vector, cutlass.Float32(0), matrix).export_to_c(".", "rmsnorm_cute", "rmsnorm")
