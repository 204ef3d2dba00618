"""The grouped router in CuTe DSL. A warp routes a token, and four lanes score each group.

The groups go to shared memory in the order of their scores, so the first 128 experts there are those that are kept. An
expert's distance from the best, counted in floats, shares one word with its place. One warp-wide minimum then finds
both. If the eighth is too far for that, beyond a factor of 16, a slower loop compares whole keys.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

EXPERTS, GROUPS, TOP = 256, 8, 8
GROUP = EXPERTS // GROUPS
ROUTED_SCALE = 2.5
PLANS = ((1024, 2), (2**31 - 1, 4))  # up to so many tokens: a block's warps
FAR = 2**25 - 1  # the largest distance that leaves 7 bits free
LOG2_E = 1.44269504
EVICT_FIRST = 0x12F0000000000000  # L2's policy, as createpolicy encodes it


def load(packs: cute.Tensor, policy: Int64 | None = None) -> cute.Tensor:
    atom = cute.make_copy_atom(cute.nvgpu.CopyG2ROp(), packs.element_type, num_bits_per_copy=128)
    registers = cute.make_fragment_like(packs)
    cute.copy(atom, packs, registers, cache_policy=policy)
    return registers


def ordered(value: Float32) -> Int32:
    """Integers that order as the floats do, since the warp's one-instruction maximum takes only integers."""
    bits = value.bitcast(Int32)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def pick(condition: cutlass.Boolean, yes: Int32, no: Int32) -> Int32:
    return type(yes)(cutlass.select_(condition, yes, no))


def of_lane(values: list[Uint32], lane: Int32) -> Uint32:
    """values[lane % 8]."""
    for bit in (1, 2, 4):
        values = [pick(lane & bit != 0, odd, even) for even, odd in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def eight_smallest(own: list[Uint32]) -> list[Uint32]:
    """Of the warp's 128 distinct tags. Each lane sorts its four, and the lane with the least head gives it up."""
    for i, j in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)):
        own[i], own[j] = cutlass.min(own[i], own[j]), cutlass.max(own[i], own[j])
    smallest = []
    for _ in range(TOP):
        smallest.append(cute.arch.warp_redux_sync(own[0], "umin"))
        taken = own[0] == smallest[-1]
        own = [pick(taken, after, tag) for tag, after in zip(own, [*own[1:], Uint32(2**32 - 1)], strict=True)]
    return smallest


@cute.jit
def top_eight(keys: list[Int32], lane: Int32) -> tuple[Int32, Int32]:
    """The key and the place of the warp's (lane % 8)-th best, where a lane has places 4 lane to 4 lane + 3."""
    top = cute.arch.warp_redux_sync(cutlass.max(keys), "max")
    tags = [cutlass.min(Uint32(top - keys[i]), Uint32(FAR)) * 128 + Uint32(4 * lane + i) for i in range(4)]
    smallest = eight_smallest(tags)
    tag = of_lane(smallest, lane)
    key, place = top - Int32(tag >> 7), Int32(tag & 127)
    if smallest[-1] >= FAR * 128:
        # The next best is the best of those after the last, in the order of key and then place.
        last_key, last_place = top, Int32(-1)
        for rank in cutlass.range(TOP, unroll=1):
            left = [(keys[i] < last_key) | ((keys[i] == last_key) & (4 * lane + i > last_place)) for i in range(4)]
            best = cutlass.max([pick(left[i], keys[i], Int32(-(2**31))) for i in range(4)])
            last_key = cute.arch.warp_redux_sync(best, "max")
            places = [pick(left[i] & (keys[i] == last_key), 4 * lane + i, Int32(128)) for i in range(4)]
            last_place = cute.arch.warp_redux_sync(cutlass.min(places), "min")
            if rank == lane % TOP:
                key, place = last_key, last_place
    return key, place


def share_of(row: cute.Tensor, group: Int32, lane: Int32) -> cute.Tensor:
    """A lane's eight of a group's experts."""
    start = row.iterator + cute.assume(group * GROUP + lane % 4 * 4, 4)
    return cute.make_tensor(start, cute.make_layout((4, 2), stride=(1, 16)))


def group_score(values: list[Float32]) -> Float32:
    """The sum of the two largest values that this lane and the three beside it hold."""
    fmax, fmin, other = cute.arch.fmax, cute.arch.fmin, cute.arch.shuffle_sync_bfly
    best, second = fmax(*values[:2]), fmin(*values[:2])
    for value in values[2:]:
        best, second = fmax(best, value), fmax(second, fmin(best, value))
    for step in (1, 2):
        rival = other(best, step)
        best, second = fmax(best, rival), fmax(fmax(second, other(second, step)), fmin(best, rival))
    return best + second


def rank_of_group(key: Int32, lane: Int32) -> Int32:
    """How many groups are ahead. A group's four lanes compare it with two groups each."""
    ahead = Int32(0)
    for rival in (lane % 4, lane % 4 + 4):
        other = cute.arch.shuffle_sync(key, 4 * rival)
        votes = cute.arch.vote_ballot_sync((other > key) | ((other == key) & (rival < lane // 4)))
        ahead += cute.arch.popc(votes & (Int32(15) << (lane & 28)))
    return ahead


@cute.kernel
def route(tensors: tuple[cute.Tensor, ...], warps: Constexpr) -> None:
    logits, correction, weights, ids = tensors
    lane, warp, _ = cute.arch.thread_idx()
    shared = cutlass.memory.SmemAllocator()
    ranked_scores = shared.allocate_tensor(Float32, cute.make_layout((4 * GROUP, warps)), 16)[None, warp]
    ranked_biased = shared.allocate_tensor(Float32, cute.make_layout((4 * GROUP, warps)), 16)[None, warp]
    ranked_groups = shared.allocate_tensor(Int32, cute.make_layout((4, warps)), 16)[None, warp]
    # Past the end the last token is routed again, so that no load waits for a branch.
    token = Int64(cutlass.min(cute.arch.block_idx()[0] * warps + warp, logits.shape[0] - 1))
    scores = load(share_of(logits[token, None], lane // 4, lane), Int64(EVICT_FIRST))
    biased = load(share_of(correction, lane // 4, lane))
    for j in cutlass.range_constexpr(8):
        scores[j] = cute.arch.rcp_approx(1.0 + cute.math.exp2(scores[j] * -LOG2_E, fastmath=True))
        biased[j] += scores[j]
    rank = rank_of_group(ordered(group_score([biased[j] for j in range(8)])), lane)
    if rank < 4:
        cute.autovec_copy(biased, share_of(ranked_biased, rank, lane))
        cute.autovec_copy(scores, share_of(ranked_scores, rank, lane))
        ranked_groups[rank] = lane // 4
    cute.arch.sync_warp()
    four = cute.local_tile(ranked_biased, (4,), (lane,)).load()
    _, place = top_eight([ordered(four[j]) for j in range(4)], lane)
    weight, expert = ranked_scores[place], ranked_groups[place >> 5] * GROUP + (place & 31)
    total = cute.arch.warp_reduction_sum(weight, threads_in_group=TOP)
    if lane < TOP:
        ids[token, lane] = expert
        weights[token, lane] = ROUTED_SCALE * weight * cute.arch.rcp_approx(total)


@cute.jit
def launch(
    logits: cute.Tensor, correction: cute.Tensor, weights: cute.Tensor, ids: cute.Tensor, stream: CUstream
) -> None:
    tokens = logits.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        if tokens > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and tokens <= PLANS[i][0]:
            warps = PLANS[i][1]
            route((logits, correction, weights, ids), warps).launch(
                grid=(cute.ceil_div(tokens, warps), 1, 1), block=(32, warps, 1), stream=stream
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    tokens = cute.sym_int()
    inputs = (fake(Float32, tokens, EXPERTS), fake(Float32, EXPERTS))
    outputs = (fake(Float32, tokens, TOP), fake(Int32, tokens, TOP))
    compiled = cute.compile(launch, *inputs, *outputs, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "grouped_router_cute", "grouped_router")
