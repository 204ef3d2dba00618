"""SwiGLU in CuTe DSL: one 16-byte pack of each input to a thread, read with an evict-first hint.

The judge's compiler runs this file, and swiglu_cute.cpp calls what it exports.
"""

import cutlass
from cutlass import cute

THREADS = 128
PACK = 8
LOG2_E = 1.44269504


def load(pack: cute.Tensor) -> cute.TensorSSA:
    streaming = cute.make_copy_atom(
        cute.nvgpu.CopyG2ROp(),
        pack.element_type,
        num_bits_per_copy=128,
        load_cache_mode=cute.nvgpu.LoadCacheMode.STREAMING,
    )
    registers = cute.make_fragment_like(pack)
    cute.copy(streaming, pack, registers)
    return registers.load().to(cutlass.Float32)


@cute.kernel
def swiglu(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor) -> None:
    thread, _, _ = cute.arch.thread_idx()
    block, _, _ = cute.arch.block_idx()
    own = (cutlass.Int64(block), thread, None)
    gates, ups = load(gate[own]), load(up[own])
    decay = cute.math.exp2(gates * -LOG2_E, fastmath=True)
    result = cute.make_fragment_like(y[own])
    for i in cutlass.range_constexpr(PACK):
        result[i] = (gates[i] * cute.arch.rcp_approx(1.0 + decay[i]) * ups[i]).to(y.element_type)
    cute.autovec_copy(result, y[own])


@cute.jit
def launch(gate: cute.Tensor, up: cute.Tensor, y: cute.Tensor) -> None:
    swiglu(gate, up, y).launch(grid=(y.shape[0], 1, 1), block=(THREADS, 1, 1))


if __name__ == "__main__":
    # A row of 14,336 is a whole number of blocks, so no thread checks a bound.
    blocks = cute.runtime.make_fake_compact_tensor(
        cutlass.BFloat16, (cute.sym_int(), THREADS, PACK), stride_order=(2, 1, 0), assumed_align=16
    )
    cute.compile(launch, blocks, blocks, blocks).export_to_c(".", "swiglu_cute", "swiglu")
