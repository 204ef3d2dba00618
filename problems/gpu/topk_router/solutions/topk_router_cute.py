"""The top-k router in CuTe DSL. Softmax keeps the order, so a warp picks a token's 8 largest logits.

A logit's distance from the largest, counted in floats, shares one word with its expert's number. One warp-wide minimum
then finds both. If the eighth is too far for that, beyond a factor of 16, a slower loop compares whole keys.
The weights are summed in fixed point, which is one instruction too.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

EXPERTS, TOP = 128, 8
PLANS = ((512, 4), (2**31 - 1, 16))  # up to so many tokens: a block's warps
UNIT = 2.0**28  # weights are at most 1, so eight of them add up in 32 bits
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
def top_eight(keys: list[Int32], top: Int32, lane: Int32) -> tuple[Int32, Int32]:
    """The key and the place of the warp's (lane % 8)-th best, where a lane has places 4 lane to 4 lane + 3."""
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


def value_of(key: Int32) -> Float32:
    return ordered(key.bitcast(Float32)).bitcast(Float32)  # it is its own inverse


@cute.kernel
def route(logits: cute.Tensor, weights: cute.Tensor, ids: cute.Tensor, warps: Constexpr) -> None:
    lane, warp, _ = cute.arch.thread_idx()
    # Past the end the last token is routed again, so that no load waits for a branch.
    token = Int64(cutlass.min(cute.arch.block_idx()[0] * warps + warp, logits.shape[0] - 1))
    four = load(cute.local_tile(logits[token, None], (4,), (lane,)), Int64(EVICT_FIRST))
    keys = [ordered(four[j]) for j in range(4)]
    top = cute.arch.warp_redux_sync(cutlass.max(keys), "max")
    key, expert = top_eight(keys, top, lane)
    weight = cute.math.exp2((value_of(key) - value_of(top)) * LOG2_E, fastmath=True)
    total = cute.arch.warp_redux_sync(pick(lane < TOP, Uint32(weight * UNIT), Uint32(0)), "add")
    if lane < TOP:
        ids[token, lane] = expert
        weights[token, lane] = weight * UNIT * cute.arch.rcp_approx(Float32(total))


@cute.jit
def launch(logits: cute.Tensor, weights: cute.Tensor, ids: cute.Tensor, stream: CUstream) -> None:
    tokens = logits.shape[0]
    for i in cutlass.range_constexpr(len(PLANS)):
        if tokens > (PLANS[i - 1][0] if cutlass.const_expr(i > 0) else 0) and tokens <= PLANS[i][0]:
            warps = PLANS[i][1]
            route(logits, weights, ids, warps).launch(
                grid=(cute.ceil_div(tokens, warps), 1, 1), block=(32, warps, 1), stream=stream
            )


def fake(dtype: type[cutlass.Numeric], *shape: int | cute.SymInt) -> cute.Tensor:
    row_major = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(dtype, shape, stride_order=row_major, assumed_align=16)


if __name__ == "__main__":
    tokens = cute.sym_int()
    arguments = (fake(Float32, tokens, EXPERTS), fake(Float32, tokens, TOP), fake(Int32, tokens, TOP))
    compiled = cute.compile(launch, *arguments, cute.runtime.make_fake_stream())
    compiled.export_to_c(".", "topk_router_cute", "topk_router")
