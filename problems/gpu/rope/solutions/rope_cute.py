"""The rotary embedding in CuTe DSL. A token's 32 query heads and 8 key heads are five parts of eight heads.

A thread rotates a pack from both halves of a head, in one part if the call is small, and else in all five with the same
angles. The heads are asked for along with the position, so their latency overlaps the two dependent reads that lead to
the angles. The last tokens are read with an evict-first hint, so that they displace their own lines in L2.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, cute

QUERY_HEADS, KEY_HEADS, HEAD, CONTEXT = 32, 8, 128, 8192
PARTS = (QUERY_HEADS + KEY_HEADS) // KEY_HEADS
PACK = 8
PLANS = ((512, 1), (2**31 - 1, PARTS))  # up to so many tokens: a thread's parts
HINTED_TOKENS = 1536
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's policies, as createpolicy encodes them


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def halves_of(head: cute.Pointer) -> cute.Tensor:
    """This thread's pack in each half of a head, or in a row's cosines and sines."""
    start = head + cute.assume(cute.arch.thread_idx()[0] * PACK, PACK)
    return cute.make_tensor(start, cute.make_layout((PACK, 2), stride=(1, HEAD // 2)))


@cute.jit
def head_of(q: cute.Tensor, k: cute.Tensor, token: Int64, part: Int32) -> cute.Pointer:
    head = cute.arch.thread_idx()[1]
    start = k[token, head, None].iterator
    if part < PARTS - 1:
        start = q[token, part * KEY_HEADS + head, None].iterator
    return start


@cute.kernel
def rope(tensors: tuple[cute.Tensor, ...], count: Constexpr) -> None:
    q, k, positions, table, q_out, k_out = tensors
    block = cutlass.Uint32(cute.arch.block_idx()[0])
    token, first = Int64(block // (PARTS // count)), Int32(block % (PARTS // count))
    policy = Int64(EVICT_FIRST) if token >= q.shape[0] - HINTED_TOKENS else Int64(EVICT_NORMAL)
    position = positions[token]
    heads = [load(halves_of(head_of(q, k, token, first + i)), policy) for i in range(count)]
    angles = load(halves_of(table[position, None].iterator))
    cos, sin = angles[None, 0].load(), angles[None, 1].load()
    for i in cutlass.range_constexpr(count):
        head = heads[i]
        low, high = head[None, 0].load().to(Float32), head[None, 1].load().to(Float32)
        head[None, 0].store((low * cos - high * sin).to(BFloat16))
        head[None, 1].store((high * cos + low * sin).to(BFloat16))
        cute.autovec_copy(head, halves_of(head_of(q_out, k_out, token, first + i)))


@cute.jit
def launch(
    q: cute.Tensor,
    k: cute.Tensor,
    positions: cute.Tensor,
    table: cute.Tensor,
    q_out: cute.Tensor,
    k_out: cute.Tensor,
    stream: CUstream,
) -> None:
    tokens = q.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        if tokens > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and tokens <= PLANS[i][0]:
            count = PLANS[i][1]
            # The bound on blocks frees the assembler to issue every load first, where it would rather save registers.
            rope((q, k, positions, table, q_out, k_out), count).launch(
                grid=(tokens * (PARTS // count), 1, 1),
                block=(HEAD // (2 * PACK), KEY_HEADS, 1),
                min_blocks_per_mp=1,
                stream=stream,
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    tokens = cute.sym_int()
    queries, keys = fake(BFloat16, tokens, QUERY_HEADS, HEAD), fake(BFloat16, tokens, KEY_HEADS, HEAD)
    arguments = (queries, keys, fake(Int64, tokens), fake(Float32, CONTEXT, HEAD), queries, keys)
    cute.compile(launch, *arguments, cute.runtime.make_fake_stream()).export_to_c(".", "rope_cute", "rope")
