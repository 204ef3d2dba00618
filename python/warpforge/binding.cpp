// A torch binding, as SOL-ExecBench wants one, for a kernel with the plain entry point of warpforge.h.
// warpforge.export() puts these before it: WF_ENTRY, WF_ON_GPU, WF_INPUT_COUNT and WF_DTYPES.
#include <torch/extension.h>

#include <cstdint>
#include <vector>

#include "warpforge.h"

#if WF_ON_GPU
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

extern "C" void WF_ENTRY(const wf_call* call);

namespace {

constexpr std::int32_t kDtypes[] = {WF_DTYPES};
constexpr std::uintptr_t kAlignment = 256;

// The tensor itself if the kernel can use it, and otherwise an aligned copy on the kernel's device.
torch::Tensor usable(const torch::Tensor& tensor) {
  const auto address = [](const torch::Tensor& of) { return reinterpret_cast<std::uintptr_t>(of.data_ptr()); };
  if (tensor.is_cuda() == WF_ON_GPU && tensor.is_contiguous() && address(tensor) % kAlignment == 0) return tensor;
  const auto options = tensor.options().device(WF_ON_GPU ? torch::kCUDA : torch::kCPU);
  const torch::Tensor room = torch::empty({tensor.numel() + static_cast<std::int64_t>(kAlignment)}, options);
  const auto start = static_cast<std::int64_t>(-address(room) % kAlignment) / tensor.element_size();
  return room.narrow(0, start, tensor.numel()).view(tensor.sizes()).copy_(tensor);
}

void call_kernel(const pybind11::args& arguments) {
  const std::size_t count = std::size(kDtypes);
  TORCH_CHECK(arguments.size() == count, "expected ", count, " inputs and outputs");
  std::vector<wf_tensor> tensors(count);
  std::vector<torch::Tensor> given(count);
  std::vector<torch::Tensor> used(count);
  for (std::size_t i = 0; i < count; ++i) {
    wf_tensor& tensor = tensors[i] = {sizeof(wf_tensor), nullptr, 0, 1, kDtypes[i], 0, {}};
    if (!THPVariable_Check(arguments[i].ptr())) {
      tensor.scalar = arguments[i].cast<double>();
      continue;
    }
    used[i] = usable(given[i] = arguments[i].cast<torch::Tensor>());
    TORCH_CHECK(used[i].dim() <= WF_MAX_RANK, "too many dimensions");
    tensor.data = used[i].data_ptr();
    tensor.elements = used[i].numel();
    for (const std::int64_t extent : used[i].sizes()) tensor.shape[tensor.rank++] = extent;
  }
  const auto outputs = static_cast<std::int32_t>(count - WF_INPUT_COUNT);
  wf_call call = {sizeof(wf_call), tensors.data(), tensors.data() + WF_INPUT_COUNT, WF_INPUT_COUNT, outputs, nullptr};
#if WF_ON_GPU
  call.stream = c10::cuda::getCurrentCUDAStream().stream();
  WF_ENTRY(&call);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
#else
  WF_ENTRY(&call);
#endif
  for (std::size_t i = WF_INPUT_COUNT; i < count; ++i) {
    if (!used[i].is_same(given[i])) given[i].copy_(used[i]);
  }
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &call_kernel); }
