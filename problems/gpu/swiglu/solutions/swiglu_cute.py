"""SwiGLU in CuTe DSL: 16 bytes of each input to a thread, with the hardware's exponential and reciprocal.

The last rows are read with an evict-first hint, so that they displace their own lines in L2 and not dirty ones.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int64, cute

WIDTH = 14336
PACK = 8
THREADS = 256
ROW_BLOCKS = WIDTH // (THREADS * PACK)  # a whole number, so no thread checks a bound
HINTED_ROWS = 512
LOG2_E = 1.44269504
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's policies, as createpolicy encodes them


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def pack_of(matrix: cute.Tensor) -> cute.Tensor:
    at = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
    return cute.make_tensor(matrix.iterator + cute.assume(at * PACK, PACK), PACK)


@cute.kernel
def swiglu(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor) -> None:
    hinted = cute.arch.block_idx()[0] >= (y.shape[0] - HINTED_ROWS) * ROW_BLOCKS
    policy = Int64(EVICT_FIRST) if hinted else Int64(EVICT_NORMAL)
    gates, ups = load(pack_of(gate), policy).load().to(Float32), load(pack_of(up), policy).load().to(Float32)
    decay = cute.math.exp2(gates * -LOG2_E, fastmath=True)
    products = cute.make_rmem_tensor(PACK, Float32)
    for i in cutlass.range_constexpr(PACK):
        products[i] = gates[i] * cute.arch.rcp_approx(1.0 + decay[i]) * ups[i]
    pack_of(y).store(products.load().to(BFloat16))


@cute.jit
def launch(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor, stream: CUstream) -> None:
    swiglu(gate, up, y).launch(grid=(y.shape[0] * ROW_BLOCKS, 1, 1), block=(THREADS, 1, 1), stream=stream)


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    matrix = fake(BFloat16, cute.sym_int(), WIDTH)
    arguments = (matrix, matrix, matrix, cute.runtime.make_fake_stream())
    cute.compile(launch, *arguments).export_to_c(".", "swiglu_cute", "swiglu")
