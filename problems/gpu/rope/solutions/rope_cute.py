"""The rotary embedding in CuTe DSL. Eight threads rotate a head, each with 16 bytes from both of its halves.

A token's 32 query heads and 8 key heads are five parts, each a block of 64 threads. The heads are asked for along with
the position, so their latency overlaps the two dependent reads that lead to the angles. The last tokens are read with
an evict-first hint, so that they displace their own lines in L2 and not dirty ones.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, cute

QUERY_HEADS, KEY_HEADS, HEAD, CONTEXT = 32, 8, 128, 8192
PACK = 8
PARTS = (QUERY_HEADS + KEY_HEADS) // KEY_HEADS
PART_THREADS = KEY_HEADS * HEAD // (2 * PACK)
HINTED_TOKENS = 4096
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000  # L2's policies, as createpolicy encodes them


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def halves_of(head: cute.Pointer) -> cute.Tensor:
    """This thread's pack in each half of a head, or in a row's cosines and sines."""
    pack = cute.arch.thread_idx()[0] % (HEAD // (2 * PACK))
    start = head + cute.assume(pack * PACK, PACK)
    return cute.make_tensor(start, cute.make_layout((PACK, 2), stride=(1, HEAD // 2)))


@cute.jit
def head_of(q: cute.Tensor, k: cute.Tensor, token: Int64, part: Int32) -> cute.Pointer:
    head = cute.arch.thread_idx()[0] // (HEAD // (2 * PACK))
    start = k[token, head, None].iterator
    if part < PARTS - 1:
        start = q[token, part * KEY_HEADS + head, None].iterator
    return start


@cute.kernel
def rope(tensors: tuple[cute.Tensor, ...]) -> None:
    q, k, positions, table, q_out, k_out = tensors
    block, _, _ = cute.arch.block_idx()
    token, part = Int64(block // PARTS), block % PARTS
    policy = Int64(EVICT_FIRST) if token >= q.shape[0] - HINTED_TOKENS else Int64(EVICT_NORMAL)
    position = positions[token]
    head = load(halves_of(head_of(q, k, token, part)), policy)
    angles = load(halves_of(table[position, None].iterator))
    low, high = head[None, 0].load().to(Float32), head[None, 1].load().to(Float32)
    cos, sin = angles[None, 0].load(), angles[None, 1].load()
    head[None, 0].store((low * cos - high * sin).to(BFloat16))
    head[None, 1].store((high * cos + low * sin).to(BFloat16))
    cute.autovec_copy(head, halves_of(head_of(q_out, k_out, token, part)))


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
    # The bound on blocks frees the assembler to issue every load first, where it would rather save registers.
    rope((q, k, positions, table, q_out, k_out)).launch(
        grid=(q.shape[0] * PARTS, 1, 1), block=(PART_THREADS, 1, 1), min_blocks_per_mp=1, stream=stream
    )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    tokens = cute.sym_int()
    queries, keys = fake(BFloat16, tokens, QUERY_HEADS, HEAD), fake(BFloat16, tokens, KEY_HEADS, HEAD)
    arguments = (queries, keys, fake(Int64, tokens), fake(Float32, CONTEXT, HEAD), queries, keys)
    cute.compile(launch, *arguments, cute.runtime.make_fake_stream()).export_to_c(".", "rope_cute", "rope")
