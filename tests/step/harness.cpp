#include "step/harness.h"

#include <cstring>
#include <stdexcept>

#include "support/gpu.h"

namespace wd::test {
namespace {

wd_context context_of(const Variant& variant, const Region& workspace) {
  auto context = sized<wd_context>();
  context.device = variant.device;
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size();
  context.threads = 2;
  context.overlap_launch = variant.overlap_launch ? 1 : 0;
  context.tuning = variant.tuning;
  context.batch_invariant = variant.batch_invariant ? 1 : 0;
  return context;
}

}  // namespace

std::vector<Variant> step_variants() {
  std::vector<Variant> all = variants_on(WD_DEVICE_CPU);
  if (wd_cuda_device_count() == 0) return all;
  all.push_back({.name = "gpu", .device = WD_DEVICE_CUDA});
  all.push_back({.name = "gpu_early", .device = WD_DEVICE_CUDA, .overlap_launch = true});
  return all;
}

Matrix2d::Matrix2d(Buffers& buffers, int row_count, int column_count, wd_dtype type)
    : Rows{nullptr, round_up(int64_t{column_count} * dtype_bytes(type), int64_t{16}) + 16, type},
      rows(row_count),
      columns(column_count) {
  data = buffers.add(rows * stride);
}

const Matrix2d& Matrix2d::fill(Random& random, float low, float high) const {
  for (int index = 0; index < rows; ++index) {
    for (int column = 0; column < columns; ++column) store(index, column, random.between(low, high));
  }
  return *this;
}

Table Matrix2d::table() const {
  Table values(rows, std::vector<double>(columns));
  for (int index = 0; index < rows; ++index) {
    for (int column = 0; column < columns; ++column) values[index][column] = load(index, column);
  }
  return values;
}

void run_on(const Variant& variant, const Buffers& buffers, const std::vector<Matrix2d>& outputs,
            size_t workspace_bytes, const Launch& launch) {
  // The sanitizers watch exact allocations, and the other variants' bands catch stray stores without them.
  const Fence fence = variant.overlap_launch ? Fence::kExact : Fence::kBands;
  const Mirror mirror(variant.device, buffers, fence);
  const Region workspace(variant.device, std::max<size_t>(workspace_bytes, 16), fence);
  if (fence != Fence::kExact) workspace.poison();
  if (launch(context_of(variant, workspace), mirror.relocator()) != WD_OK) throw std::runtime_error(wd_last_error());
  if (variant.device == WD_DEVICE_CUDA) wait_for_gpu(nullptr, "an operation of step.h");
  if (fence != Fence::kExact) static_cast<void>(workspace.contents());

  std::vector<Bytes> after = mirror.contents();
  std::vector<uint8_t*> bases;
  bases.reserve(after.size());
  for (Bytes& bytes : after) bases.push_back(bytes.data());
  const Relocate result = relocator(buffers, bases);
  for (const Matrix2d& output : outputs) {
    for (int row = 0; row < output.rows; ++row) {
      std::memcpy(output.at(row, 0), result(output.at(row, 0)), size_t{1} * output.columns * dtype_bytes(output.dtype));
    }
  }
  for (size_t i = 0; i < after.size(); ++i) {
    if (after[i] != *buffers.all[i])
      throw std::runtime_error(text("the call wrote outside its outputs, in buffer ", i));
  }
}

std::string refusal_of(size_t workspace_bytes, const Launch& launch) {
  const Region workspace(WD_DEVICE_CPU, workspace_bytes, Fence::kBands);
  return launch(context_of(step_variants().front(), workspace), in_place) == WD_OK ? "accepted" : wd_last_error();
}

}  // namespace wd::test
