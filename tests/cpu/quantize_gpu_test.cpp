// The CUDA quantisers against the CPU's, bit for bit.
#include <random>

#include "cpu/weights.h"
#include "cuda/runtime/device.h"

namespace wd::cpu_test {
namespace {

// A vector's twin on the GPU, `offset` bytes into an allocation.
template <class T>
class Twin {
 public:
  explicit Twin(const std::vector<T>& host, size_t offset = 0) : count_(host.size()) {
    if (host.empty()) return;
    memory_ = cuda::allocate(offset + count_ * sizeof(T));
    data_ = memory_.get() + offset;
    cuda::copy(data_, host.data(), count_ * sizeof(T));
  }
  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(data_); }
  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> host(count_);
    cuda::copy(host.data(), data_, count_ * sizeof(T));
    return host;
  }

 private:
  size_t count_;
  cuda::DeviceMemory memory_;
  uint8_t* data_ = nullptr;
};

struct GpuWeights {
  explicit GpuWeights(const Weights& host)
      : codes(host.codes, 4),
        scales(host.scales),
        zero_points(host.zero_points),
        global_scales(host.global_scales),
        projection(host.projection()) {
    projection.weights = codes.data();
    projection.scales = scales.data();
    projection.zero_points = zero_points.data();
    projection.global_scales = global_scales.data();
  }
  Twin<uint8_t> codes, scales, zero_points;
  Twin<float> global_scales;
  wd_projection projection;
};

wd_context gpu_context() {
  auto context = sized<wd_context>();
  context.device = WD_DEVICE_CUDA;
  return context;
}

void expect_same_quantized(const Weights& empty, const Bf16s& source, size_t dense_offset) {
  const GpuWeights gpu(empty);
  const Twin gpu_source(source, dense_offset);
  const wd_context context = gpu_context();
  const wd_dense dense{sizeof dense, gpu_source.data(), 0, 0};
  succeed(wd_quantize(&context, &empty.shape, &dense, &gpu.projection));
  Weights cpu = empty;
  cpu.quantize(source);
  EXPECT_EQ(gpu.codes.download(), cpu.codes);
  EXPECT_EQ(gpu.scales.download(), cpu.scales);
  EXPECT_EQ(gpu.zero_points.download(), cpu.zero_points);
  const std::vector<float> global_scales = gpu.global_scales.download();
  for (size_t i = 0; i < global_scales.size(); ++i) EXPECT_EQ(bits_of(global_scales[i]), bits_of(cpu.global_scales[i]));
}

// From the second expert on, where there is one.
void expect_same_dequantized(const Weights& cpu, size_t dense_offset) {
  const int first = cpu.shape.num_experts > 1 ? 1 : 0;
  Bf16s expected = cpu.dequantize();
  expected.erase(expected.begin(), expected.begin() + int64_t{first} * cpu.shape.rows * cpu.shape.columns);
  const GpuWeights gpu(cpu);
  const Twin target(Bf16s(expected.size()), dense_offset);
  const wd_context context = gpu_context();
  const wd_dense dense{sizeof dense, target.data(), 0, 0};
  succeed(wd_dequantize(&context, &cpu.shape, &gpu.projection, first, cpu.shape.num_experts - first, &dense));
  EXPECT_EQ(target.download(), expected);
}

class GpuQuantize : public EachFormat {
 protected:
  void SetUp() override {
    if (wd_cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }
};

TEST_P(GpuQuantize, MatchesTheCpu) {
  for (const WeightsOptions& options : variations(GetParam())) {
    Weights weights(GetParam(), 3, 139, 328, options);
    const Bf16s source = random_bf16(weights.count(), 5, 0.02F);
    expect_same_quantized(weights, source, 0);
    expect_same_quantized(weights, source, 2);
    weights.quantize(source);
    expect_same_dequantized(weights, 0);
    expect_same_dequantized(weights, 2);
  }
}

// Each expert draws from sixteen exponents: the first has subnormals, and the last has infinity and NaN.
TEST_P(GpuQuantize, MatchesTheCpuOverTheWholeRange) {
  for (const WeightsOptions& options : variations(GetParam())) {
    const Weights weights(GetParam(), 16, 16, 264, options);
    std::mt19937 engine(6);
    Bf16s source(weights.count());
    for (size_t i = 0; i < source.size(); ++i) {
      source[i] = static_cast<uint16_t>((engine() & 0x87ffU) | ((i * 16 / source.size()) << 11));
    }
    expect_same_quantized(weights, source, 0);
  }
}

TEST_P(GpuQuantize, DequantisesEveryCodeAsTheCpuDoes) { expect_same_dequantized(every_code(GetParam()), 0); }

INSTANTIATE_TEST_SUITE_P(Cuda, GpuQuantize, testing::ValuesIn(format_ids()), format_test_name);

}  // namespace
}  // namespace wd::cpu_test
