import cutlass
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

compiled = {}


@cute.kernel
def rmsnorm(x: cute.Tensor, weight: cute.Tensor, scale: cutlass.Float32, y: cute.Tensor):
    lane, _, _ = cute.arch.thread_idx()
    row, _, _ = cute.arch.block_idx()
    width = x.shape[1]
    squares = cutlass.Float32(0)
    for step in cutlass.range_constexpr(width // 32):
        value = x[row, step * 32 + lane]
        squares += value * value
    for level in cutlass.range_constexpr(5):
        squares += cute.arch.shuffle_sync_bfly(squares, offset=1 << level)
    factor = scale * cute.math.rsqrt(squares / width + 1e-6)
    for step in cutlass.range_constexpr(width // 32):
        column = step * 32 + lane
        y[row, column] = x[row, column] * factor * weight[column]


@cute.jit
def launch(x: cute.Tensor, weight: cute.Tensor, scale: cutlass.Float32, y: cute.Tensor):
    rmsnorm(x, weight, scale, y).launch(grid=(x.shape[0], 1, 1), block=(32, 1, 1))


def run(x, norm_weight, scale, y):
    arguments = (from_dlpack(x), from_dlpack(norm_weight), cutlass.Float32(scale), from_dlpack(y))
    if x.shape not in compiled:
        compiled[x.shape] = cute.compile(launch, *arguments)
    compiled[x.shape](*arguments)


# Under the plain C binding the compiler runs this file, and rmsnorm_cute.cpp calls what it exports.
if __name__ == "__main__":
    fake = cute.runtime.make_fake_compact_tensor
    matrix = fake(cutlass.Float32, (cute.sym_int(), 256), stride_order=(1, 0))
    vector = fake(cutlass.Float32, (256,))
    cute.compile(launch, matrix, vector, cutlass.Float32(1), matrix).export_to_c(".", "rmsnorm_cute", "rmsnorm")
