import triton
import triton.language as tl


@triton.jit
def rmsnorm(x, weight, scale, y, width: tl.constexpr):
    columns = tl.arange(0, width)
    row = tl.program_id(0) * width + columns
    values = tl.load(x + row)
    factor = tl.rsqrt(tl.sum(values * values) / width + 1e-6)
    tl.store(y + row, values * factor * tl.load(weight + columns) * scale)


def run(x, norm_weight, scale, y):
    rmsnorm[(x.shape[0],)](x, norm_weight, scale, y, x.shape[1])
