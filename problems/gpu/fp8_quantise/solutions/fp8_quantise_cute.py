"""FP8 quantisation in CuTe DSL: a few lanes hold a group in registers, so it is read once.

Its largest magnitude is found on packed BF16 pairs. Blocks divide a row evenly, so no thread checks a bound. The last
rows are read with an evict-first hint, so that they displace their own lines in L2 and not dirty ones.
"""

import functools

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

HIDDEN, GROUP = 7168, 128
PACK = 8
PLANS = ((512, 224, 8), (2**31 - 1, 32, 4))  # up to so many rows: a block's threads, and a group's lanes
HINTED_ROWS = 4096
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's policies, as createpolicy encodes them


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def share_of(matrix: cute.Tensor, group: Int64, lanes: int) -> cute.Tensor:
    """This lane's packs of a group."""
    packs = cute.make_layout((PACK, GROUP // (PACK * lanes)), stride=(1, PACK * lanes))
    start = group * GROUP + cute.arch.thread_idx()[0] * PACK
    return cute.make_tensor(matrix.iterator + cute.assume(start, PACK), packs)


def larger_magnitudes(first: Int32, second: Int32) -> Int32:
    """Of two BF16 pairs. The signs mean nothing, and NaN is kept."""
    code = "max.NaN.xorsign.abs.bf16x2 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[first, second], has_side_effects=False)


@cute.kernel
def quantise(tensors: tuple[cute.Tensor, ...], first_hinted: Int32, threads: Constexpr, lanes: Constexpr) -> None:
    x, q, scales = tensors
    block = cute.arch.block_idx()[0]
    group = Int64(block) * (threads // lanes) + cute.arch.thread_idx()[1]
    policy = Int64(EVICT_FIRST) if block >= first_hinted else Int64(EVICT_NORMAL)
    packs = load(share_of(x, group, lanes), policy)
    pairs = cute.recast_tensor(packs, Int32)
    pair = functools.reduce(larger_magnitudes, [pairs[i] for i in range(cute.size(pairs))])
    pair = cute.arch.warp_reduction(pair, larger_magnitudes, threads_in_group=lanes)
    largest = (larger_magnitudes(pair, pair << 16) & 0x7FFF0000).bitcast(Float32)
    scale = cute.arch.fmax(largest, 1e-4, nan=True) * (1 / 448)
    quantised = cute.make_rmem_tensor(packs.shape, q.element_type)
    quantised.store((packs.load().to(Float32) * (1.0 / scale)).to(q.element_type))
    cute.autovec_copy(quantised, share_of(q, group, lanes))
    if cute.arch.thread_idx()[0] == 0:
        cute.make_tensor(scales.iterator + group, 1)[0] = scale


@cute.jit
def launch(x: cute.Tensor, q: cute.Tensor, scales: cute.Tensor, stream: CUstream) -> None:
    rows = x.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        if rows > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and rows <= PLANS[i][0]:
            _, threads, lanes = PLANS[i]
            row_blocks = HIDDEN // GROUP * lanes // threads
            quantise((x, q, scales), (rows - HINTED_ROWS) * row_blocks, threads, lanes).launch(
                grid=(rows * row_blocks, 1, 1), block=(lanes, threads // lanes, 1), stream=stream
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    tokens = cute.sym_int()
    outputs = (fake(cutlass.Float8E4M3FN, tokens, HIDDEN), fake(Float32, tokens, HIDDEN // GROUP))
    compiled = cute.compile(launch, fake(BFloat16, tokens, HIDDEN), *outputs, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "fp8_quantise_cute", "fp8_quantise")
