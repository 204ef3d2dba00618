#include "bench/step_workload.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "bench/succeed.h"

namespace wd::bench {
namespace {

constexpr size_t kValueBytes = sizeof(uint16_t);
constexpr float kEpsilon = 1e-6F;

template <class Struct>
Struct sized() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

// A sliding layer keeps only its window.
int slots_of(const Decoder& decoder, int layer, int context) {
  return decoder.window_of(layer) == 0 ? context : std::min(context, decoder.window);
}

size_t cache_values(const Decoder& decoder, int layer, int tokens, int context) {
  return size_t{2} * tokens * decoder.kv_heads * slots_of(decoder, layer, context) * decoder.head_size;
}

wd_linear linear_of(const wd_experts& rules, const wd_projection* first, int rows) {
  auto linear = sized<wd_linear>();
  linear.format = rules.format;
  linear.group_size = rules.group_size;
  linear.first = first;
  linear.first_rows = rows;
  return linear;
}

wd_linear linear_of(const BoundExperts& dense) {
  return linear_of(dense.experts, dense.experts.up, dense.experts.intermediate);
}

void project(const wd_context& context, wd_linear linear, const wd_input& input, void* y,
             const void* residual = nullptr, wd_dtype dtype = WD_BF16) {
  auto output = sized<wd_output>();
  output.y = y;
  output.y_dtype = dtype;
  output.residual = residual;
  linear.read_early = context.overlap_launch;
  succeed(wd_linear_forward(&context, &linear, &input, &output));
}

}  // namespace

size_t StepWorkload::cache_bytes(const Decoder& decoder, int layers, int tokens, int context) {
  size_t values = 0;
  for (int layer = 0; layer < layers; ++layer) values += cache_values(decoder, layer, tokens, context);
  return values * kValueBytes;
}

StepWorkload::StepWorkload(measure::Device& device, const StepWeights& weights, int tokens, int context, uint64_t seed)
    : device_(&device),
      weights_(&weights),
      decoder_(&weights.model().decoder),
      hidden_(weights.model().blocks.experts.hidden),
      tokens_(tokens),
      context_(context),
      workspace_bytes_(workspace_bytes()) {
  const Model& blocks = weights.model().blocks;
  const auto layers = static_cast<int>(weights.layers().size());
  const auto for_tokens = [&](size_t bytes) { return allocate(tokens * bytes); };
  measure::Random random(seed);
  for (int layer = 0; layer < layers; ++layer) {
    caches_.push_back(draw(cache_values(*decoder_, layer, tokens, context), random));
  }
  workspace_ = allocate(workspace_bytes_);
  table_ = draw(static_cast<size_t>(tokens) * hidden_, random);  // only the rows that are read
  angles_ = draw(static_cast<size_t>(tokens) * decoder_->head_size, random);
  for (uint8_t** list : {&ids_, &lengths_, &next_ids_}) *list = for_tokens(sizeof(int32_t));
  for (uint8_t** rows : {&before_, &after_, &normed_, &mlp_output_}) *rows = for_tokens(kValueBytes * hidden_);
  expert_ids_ = for_tokens(sizeof(int32_t) * layers * blocks.top_k);
  qkv_ = for_tokens(kValueBytes * (decoder_->heads + 2 * decoder_->kv_heads) * decoder_->head_size);
  attended_ = for_tokens(kValueBytes * decoder_->heads * decoder_->head_size);
  router_logits_ = for_tokens(sizeof(float) * blocks.experts.num_experts);
  neurons_ = for_tokens(kValueBytes * std::max(1, decoder_->dense_intermediate));
  logits_ = for_tokens(kValueBytes * decoder_->vocabulary);

  std::vector<int32_t> list(tokens, context);
  device.copy(lengths_, list.data(), tokens * sizeof(int32_t));
  std::iota(list.begin(), list.end(), 0);
  device.copy(ids_, list.data(), tokens * sizeof(int32_t));
}

uint8_t* StepWorkload::allocate(size_t bytes) { return memory_.emplace_back(device_->allocate(bytes)).get(); }

uint8_t* StepWorkload::draw(size_t values, measure::Random& random) {
  measure::Palette palette{};
  for (uint32_t& word : palette) word = uint32_t{float_to_bf16(0.7F * random.bell())} << 16;
  for (uint32_t& word : palette) word |= float_to_bf16(0.7F * random.bell());
  const size_t bytes = round_up(values * kValueBytes, measure::kMemoryAlignment);
  uint8_t* data = allocate(bytes);
  device_->fill({data, bytes}, palette, random.bits());
  return data;
}

wd_attention StepWorkload::attention_of(int layer) const {
  const auto& gains = weights_->layers()[layer].gains;
  auto attention = sized<wd_attention>();
  attention.heads = decoder_->heads;
  attention.kv_heads = decoder_->kv_heads;
  attention.head_size = decoder_->head_size;
  attention.window = decoder_->window_of(layer) == 0 ? 0 : slots_of(*decoder_, layer, context_);
  attention.rotary_size = decoder_->rotary_size == 0 ? decoder_->head_size : decoder_->rotary_size;
  if (decoder_->sinks) attention.sinks = gains[StepWeights::kSinks];
  if (decoder_->norms == HeadNorms::kNone) return attention;
  attention.norm_scope = decoder_->norms == HeadNorms::kAllHeads ? WD_NORM_ALL_HEADS : WD_NORM_HEAD;
  attention.q_gain = gains[StepWeights::kQueryNorm];
  attention.k_gain = gains[StepWeights::kKeyNorm];
  attention.epsilon = kEpsilon;
  return attention;
}

size_t StepWorkload::workspace_bytes() const {
  const wd_attention attention = attention_of(0);
  const int widest = std::max({hidden_, attention.heads * attention.head_size, decoder_->dense_intermediate});
  const wd_block& block = weights_->layers().back().block;
  std::array<size_t, 3> sizes{};
  succeed(wd_attention_workspace_bytes(&attention, tokens_, &sizes.at(0)));
  succeed(wd_linear_workspace_bytes(widest, tokens_, &sizes.at(1)));
  if (block.experts != nullptr)
    succeed(wd_workspace_bytes(&block, tokens_, weights_->model().blocks.top_k, &sizes.at(2)));
  return std::ranges::max(sizes);
}

wd_input StepWorkload::input_of(const uint8_t* x, int width) const {
  auto input = sized<wd_input>();
  input.tokens = tokens_;
  input.width = width;
  input.x = x;
  input.epsilon = kEpsilon;
  return input;
}

// Adds the last MLP's output, or the embedding, to the residual stream, and norms the sum.
wd_input StepWorkload::stream_input(bool first_layer, const uint8_t* gain) const {
  wd_input input = input_of(mlp_output_, hidden_);
  input.addend = first_layer ? nullptr : after_;
  input.gain = gain;
  input.sum = before_;
  return input;
}

void StepWorkload::attend(const wd_context& context, int layer) const {
  const Layer& weights = weights_->layers()[layer];
  const int wide = weights.q.experts.intermediate;
  const int narrow = weights.k.experts.intermediate;
  wd_linear qkv = linear_of(weights.q);
  qkv.second = weights.k.experts.up;
  qkv.third = weights.v.experts.up;
  qkv.second_rows = qkv.third_rows = narrow;
  project(context, qkv, stream_input(layer == 0, weights.gains[StepWeights::kAttentionNorm]), qkv_);

  wd_attention attention = attention_of(layer);
  attention.read_early = context.overlap_launch;
  auto cache = sized<wd_cache>();
  cache.keys = caches_[layer];
  cache.values = caches_[layer] + cache_values(*decoder_, layer, tokens_, context_) / 2 * kValueBytes;
  cache.pages = tokens_;
  cache.page_size = slots_of(*decoder_, layer, context_);
  cache.ring = attention.window != 0 ? 1 : 0;
  auto batch = sized<wd_attention_batch>();
  batch.tokens = tokens_;
  batch.q = qkv_;
  batch.k = qkv_ + kValueBytes * wide;
  batch.v = qkv_ + kValueBytes * (wide + narrow);
  batch.q_stride = batch.k_stride = batch.v_stride = static_cast<int64_t>(kValueBytes) * (wide + 2 * narrow);
  batch.y = attended_;
  batch.lengths = reinterpret_cast<const int32_t*>(lengths_);
  batch.cos = angles_;
  batch.sin = angles_ + kValueBytes * attention.rotary_size / 2;
  batch.angle_stride = static_cast<int64_t>(kValueBytes) * attention.rotary_size;
  succeed(wd_attention_forward(&context, &attention, &cache, &batch));

  project(context, linear_of(weights.output), input_of(attended_, wide), after_, before_);
}

void StepWorkload::run_dense_mlp(const wd_context& context, const Layer& layer) const {
  const wd_experts& mlp = layer.shared.experts;
  wd_input input = input_of(after_, hidden_);
  input.gain = layer.gains[StepWeights::kMlpNorm];
  wd_linear gate_up = linear_of(mlp, mlp.gate, mlp.intermediate);
  gate_up.second = mlp.up;
  gate_up.second_rows = mlp.intermediate;
  gate_up.activated = 1;
  project(context, gate_up, input, neurons_);
  project(context, linear_of(mlp, mlp.down, hidden_), input_of(neurons_, mlp.intermediate), mlp_output_);
}

// The router's matmul is a projection too, which leaves the normed tokens for the experts.
void StepWorkload::run_block(const wd_context& context, int layer) const {
  const Layer& weights = weights_->layers()[layer];
  wd_input input = input_of(after_, hidden_);
  input.gain = weights.gains[StepWeights::kMlpNorm];
  input.normed = normed_;
  auto router = sized<wd_projection>();
  router.weights = weights.router.weights;
  router.bias = weights.router.logit_bias;
  router.bias_dtype = WD_F32;
  project(context, linear_of({}, &router, weights.router.num_experts), input, router_logits_, nullptr, WD_F32);

  auto batch = sized<wd_batch>();
  batch.tokens = tokens_;
  batch.top_k = weights_->model().blocks.top_k;
  batch.x = normed_;
  batch.logits = router_logits_;
  batch.ids = expert_ids_ + sizeof(int32_t) * layer * tokens_ * batch.top_k;
  batch.y = mlp_output_;
  succeed(wd_block_forward(&context, &weights.block, &batch));
}

void StepWorkload::run(wd_context context) const {
  context.stream = device_->stream();
  context.workspace = workspace_;
  context.workspace_bytes = workspace_bytes_;
  const wd_embedding embedding{sizeof embedding, table_, 0, hidden_, 0};
  const wd_tokens last{sizeof last, tokens_, ids_, WD_I32, tokens_};
  succeed(wd_embed(&context, &embedding, &last, mlp_output_, 0));
  for (int index = 0; const Layer& layer : weights_->layers()) {
    attend(context, index);
    if (layer.block.experts == nullptr) {
      run_dense_mlp(context, layer);
    } else {
      run_block(context, index);
    }
    ++index;
  }
  const uint8_t* final_gain = weights_->layers().front().gains[StepWeights::kMlpNorm];
  project(context, linear_of(weights_->head()), stream_input(false, final_gain), logits_);
  const wd_tokens next{sizeof next, tokens_, next_ids_, WD_I32, decoder_->vocabulary};
  succeed(wd_argmax(&context, logits_, 0, WD_BF16, &next));
}

std::vector<uint16_t> StepWorkload::logits() const {
  std::vector<uint16_t> values(static_cast<size_t>(tokens_) * decoder_->vocabulary);
  device_->copy(values.data(), logits_, values.size() * kValueBytes);
  return values;
}

double StepWorkload::distinct_experts() const {
  std::vector<int32_t> ids(static_cast<size_t>(tokens_) * weights_->model().blocks.top_k);
  double total = 0;
  int blocks = 0;
  for (size_t layer = 0; layer < weights_->layers().size(); ++layer) {
    if (weights_->layers()[layer].block.experts == nullptr) continue;
    device_->copy(ids.data(), expert_ids_ + layer * ids.size() * sizeof(int32_t), ids.size() * sizeof(int32_t));
    total += static_cast<double>(std::set(ids.begin(), ids.end()).size());
    ++blocks;
  }
  return blocks == 0 ? 0 : total / blocks;
}

}  // namespace wd::bench
