#include "bench/experts_layout.h"

#include <warpdecode/quantize.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "bench/succeed.h"
#include "format/formats.h"
#include "format/quantize_codes.h"

namespace wd::bench {
namespace {

using measure::Palette;
using Role = ExpertsLayout::Role;

constexpr float kBiasDeviation = 0.1F;
constexpr float kTypicalE4m3Scale = 128;
constexpr size_t kMostGaussianWeights = size_t{1} << 22;  // some 400 exceptions; larger matrices repeat them

template <class Draw>
Palette palette_of(int bits, const Draw& draw) {
  Palette palette{};
  for (uint32_t& word : palette) {
    for (int shift = 0; shift < 32; shift += bits) word |= uint32_t{draw()} << shift;
  }
  return palette;
}

// What one projection's tensors are drawn from.
class Distributions {
 public:
  Distributions(const FormatInfo& format, wd_dtype scale_dtype, int columns, uint64_t seed)
      : format_(format),
        scale_dtype_(scale_dtype),
        weight_deviation_(1 / std::sqrt(static_cast<float>(columns))),
        random_(seed) {}

  Palette palette(Role role) {
    if (role == Role::kBias) return palette_of(16, [&] { return float_to_bf16(kBiasDeviation * random_.bell()); });
    if (role == Role::kZeroPoints) return palette_of(4, [&] { return static_cast<uint32_t>(7 + random_.bits() % 3); });
    Palette result{};
    with_checkpoint_codec(format_.id, [&]<class Codec>(Codec) {
      if constexpr (Codec::kScaled) {
        result = quantized<typename Codec::Element>(role);
      } else {
        result = palette_of(16, [&] { return float_to_bf16(weight_deviation_ * random_.bell()); });
      }
    });
    return result;
  }

 private:
  template <class Element>
  Palette quantized(Role role) {
    const float code_deviation = Encoder<Element>::kLargest / 3;
    const float centre = std::is_same_v<Element, Uint4Element> ? Uint4Element::kDefaultZeroPoint : 0;
    const float scale = weight_deviation_ / code_deviation;
    if (role == Role::kGlobalScales) return scales(scale / kTypicalE4m3Scale, WD_F32);
    if (role == Role::kScales) return scales(format_.needs_global_scale ? kTypicalE4m3Scale : scale, scale_dtype_);
    return palette_of(Element::kBits,
                      [&] { return Encoder<Element>::encode(centre + code_deviation * random_.bell()); });
  }

  // They span an octave, so that a kernel that reads the wrong scale fails the check.
  Palette scales(float typical, wd_dtype dtype) {
    return palette_of(8 * dtype_bytes(dtype),
                      [&] { return encode_scale(typical * static_cast<float>(0.6 + 0.6 * random_.uniform()), dtype); });
  }

  FormatInfo format_;
  wd_dtype scale_dtype_;
  float weight_deviation_;
  measure::Random random_;
};

}  // namespace

ExpertsLayout::ExpertsLayout(const wd_experts& rules, bool biases, size_t count, bool up_alone)
    : rules_(rules), biases_(biases), count_(count) {
  if (rules.activation != WD_RELU2 && !up_alone) add_projection(0);
  add_projection(1);
  if (!up_alone) add_projection(2);
}

wd_matrices ExpertsLayout::matrices_of(size_t projection, int experts) const {
  wd_matrices matrices{sizeof matrices,   experts, rules_.intermediate, rules_.hidden, rules_.format,
                       rules_.group_size, 0};
  matrices.is_down = projection == 2 ? 1 : 0;
  if (matrices.is_down != 0) std::swap(matrices.rows, matrices.columns);
  return matrices;
}

double ExpertsLayout::expert_bytes() const {
  size_t list_bytes = 0;
  for (const auto& [projection, packed] : packed_) list_bytes += packed.list_bytes();
  return static_cast<double>(expert_bytes_) + static_cast<double>(list_bytes) / rules_.num_experts;
}

void ExpertsLayout::add_projection(size_t projection) {
  const wd_matrices matrix = matrices_of(projection, 1);
  // Grouped formats ship with 16-bit scales.
  const bool grouped = format_info(rules_.format).block_columns == kCallersGroup;
  wd_layout layout{};
  layout.size = sizeof layout;
  succeed(wd_quantized_layout(&matrix, grouped ? WD_BF16 : WD_DTYPE_DEFAULT, &layout));
  scale_dtype_ = static_cast<wd_dtype>(layout.scale_dtype);

  const auto add = [&](Role role, size_t expert_bytes) {
    if (expert_bytes == 0) return;
    tensors_.push_back({projection, role, matrix.columns, bytes_, expert_bytes});
    bytes_ += round_up(count_ * expert_bytes, measure::kMemoryAlignment);
    expert_bytes_ += expert_bytes;
  };
  add(Role::kWeights, layout.weight_bytes);
  add(Role::kScales, layout.scale_bytes);
  add(Role::kZeroPoints, layout.zero_point_bytes);
  add(Role::kGlobalScales, layout.global_scale_bytes);
  add(Role::kBias, biases_ ? sizeof(uint16_t) * matrix.rows : 0);
  add(Role::kExceptions, layout.exception_bytes);
}

void ExpertsLayout::fill(measure::Device& device, uint8_t* base, uint64_t seed, const Sample& sample) {
  measure::Random seeds(seed);
  for (const Tensor& tensor : tensors_) {
    if (rules_.format == WD_FORMAT_BF16_PACKED && tensor.role != Role::kBias) {
      if (tensor.role == Role::kWeights) pack(device, base, tensor.projection, seeds.bits(), sample);
      continue;
    }
    Distributions distributions(format_info(rules_.format), scale_dtype_, tensor.columns, seeds.bits());
    device.fill({base + tensor.offset, round_up(count_ * tensor.expert_bytes, measure::kMemoryAlignment)},
                distributions.palette(tensor.role), seeds.bits());
  }
}

void ExpertsLayout::pack(measure::Device& device, uint8_t* base, size_t projection, uint64_t seed,
                         const Sample& sample) {
  const wd_matrices matrices = matrices_of(projection, rules_.num_experts);
  std::vector<wd_projection> layers;
  for (size_t first = 0; first < count_; first += rules_.num_experts) {
    BoundExperts bound;
    bind(base, first, rules_.num_experts, bound);
    layers.push_back(bound.projections.at(projection));
  }
  const size_t weights = (size_t{0} + matrices.rows + matrices.num_experts) * matrices.columns;
  const float deviation = 1 / std::sqrt(static_cast<float>(matrices.columns));
  const Sample gaussian =
      gaussian_sample(sample.empty() ? std::min(weights, kMostGaussianWeights) : 0, deviation, seed);
  packed_.try_emplace(projection, device, matrices, sample.empty() ? gaussian : sample, seed % matrices.rows, layers);
}

void ExpertsLayout::bind(const uint8_t* base, size_t first, int count, BoundExperts& bound) const {
  for (const Tensor& tensor : tensors_) {
    wd_projection& projection = bound.projections.at(tensor.projection);
    const uint8_t* data = base + tensor.offset + first * tensor.expert_bytes;
    projection.size = sizeof projection;
    projection.scale_dtype = scale_dtype_;
    if (tensor.role == Role::kWeights) projection.weights = data;
    if (tensor.role == Role::kScales) projection.scales = data;
    if (tensor.role == Role::kZeroPoints) projection.zero_points = data;
    if (tensor.role == Role::kGlobalScales) projection.global_scales = reinterpret_cast<const float*>(data);
    if (tensor.role == Role::kBias) projection.bias = data;
    if (tensor.role == Role::kExceptions) projection.exceptions = data;
  }
  for (const auto& [projection, packed] : packed_) {
    packed.bind_list(first / rules_.num_experts, bound.projections.at(projection));
  }
  auto& [gate, up, down] = bound.projections;
  bound.experts = rules_;
  bound.experts.num_experts = count;
  bound.experts.gate = gate.weights == nullptr ? nullptr : &gate;
  bound.experts.up = &up;
  bound.experts.down = &down;
}

void ExpertsLayout::fetch(measure::Device& device, const uint8_t* base, size_t expert, std::vector<uint8_t>& host,
                          BoundExperts& bound) const {
  const ExpertsLayout one(rules_, biases_, 1);
  host.resize(one.bytes());
  for (size_t index = 0; index < tensors_.size(); ++index) {
    const Tensor& tensor = tensors_[index];
    device.copy(host.data() + one.tensors_[index].offset, base + tensor.offset + expert * tensor.expert_bytes,
                tensor.expert_bytes);
  }
  one.bind(host.data(), 0, 1, bound);
  for (const auto& [projection, packed] : packed_) packed.bind_host_list(bound.projections.at(projection));
}

}  // namespace wd::bench
