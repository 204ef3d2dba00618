// warpdecode run: one layer's MoE block on the tensors of a file.
#include <warpdecode/warpdecode.h>

#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "bench/report.h"
#include "checkpoint/load.h"
#include "command/command.h"
#include "cuda/runtime/device.h"
#include "device_choice.h"
#include "messages.h"
#include "run_input.h"

namespace wd::cli {
namespace {

using checkpoint::Array;
using checkpoint::Dtype;

struct Options {
  std::string checkpoint;
  int layer = 0;
  std::string input;
  std::string output;
  std::string device = "auto";
  std::string kernel = "auto";
  int threads = 0;
};

// Gives arrays an address on the chosen device. On the CPU that is their own.
class Staging {
 public:
  explicit Staging(wd_device device) : on_gpu_(device == WD_DEVICE_CUDA) {}

  void* reserve(const Array& array) {
    if (!on_gpu_ || array.bytes() == 0) return array.data();
    return copies_.emplace_back(cuda::allocate(array.bytes())).get();
  }
  void* send(const Array& array) {
    void* address = reserve(array);
    if (on_gpu_) cuda::copy(address, array.data(), array.bytes());
    return address;
  }
  void fetch(const void* address, const Array& array) const {
    if (on_gpu_) cuda::copy(array.data(), address, array.bytes());
  }

 private:
  bool on_gpu_;
  std::vector<cuda::DeviceMemory> copies_;
};

wd_context context_for(const Options& options) {
  require(options.threads >= 0 && options.threads <= 1024, "--threads is {}; it must be from 0 to 1024",
          options.threads);
  wd_context context{};
  context.size = sizeof context;
  context.device = device_named(options.device);
  context.kernel =
      static_cast<int32_t>(std::ranges::find(bench::kKernelNames, options.kernel) - bench::kKernelNames.begin());
  context.threads = options.threads;
  context.batch_invariant = 1;
  return context;
}

void check_output(const Options& options, const checkpoint::Checkpoint& tensors) {
  const auto is = [&](const std::filesystem::path& path) {
    std::error_code error;
    return std::filesystem::equivalent(options.output, path, error);
  };
  require(!is(options.input), "--output {} is the input file", options.output);
  const bool is_config =
      options.output.ends_with(".json") && is(tensors.folder() / std::filesystem::path(options.output).filename());
  require(!tensors.uses_file(options.output) && !is_config, "--output {} is one of the checkpoint's files",
          options.output);
  checkpoint::check_writable(options.output);
}

// Fills `output`, and `routing` too if the block has a router.
void forward(wd_context context, const wd_block& block, Staging& staging, const Array& hidden_states,
             const Routing& routing, const Array& output) {
  wd_batch batch{};
  batch.size = sizeof batch;
  batch.tokens = output.shape()[0];
  batch.top_k = static_cast<int32_t>(routing.ids.shape()[1]);
  batch.x = staging.send(hidden_states);
  batch.ids = staging.send(routing.ids);
  batch.ids_dtype = WD_I64;
  batch.routing_weights = staging.send(routing.weights);
  batch.y = staging.reserve(output);

  check(wd_workspace_bytes(&block, batch.tokens, batch.top_k, &context.workspace_bytes));
  const Array workspace("workspace", Dtype::kU8, {static_cast<int64_t>(context.workspace_bytes)});
  context.workspace = staging.reserve(workspace);
  check(wd_block_forward(&context, &block, &batch));
  staging.fetch(batch.y, output);
  staging.fetch(batch.ids, routing.ids);
  staging.fetch(batch.routing_weights, routing.weights);
}

void write_output(const std::string& path, const Array& output, const Routing& routing) {
  std::vector<checkpoint::OutputTensor> tensors;
  for (const Array* array : {&output, &routing.ids, &routing.weights}) {
    tensors.push_back({array->name(), array->dtype(), array->shape(), array->data()});
  }
  std::signal(SIGXFSZ, SIG_IGN);  // past a file-size limit, fail and remove the draft instead of dying
  checkpoint::write_safetensors(path, tensors);
}

int run(const Options& options) {
  const wd_context context = context_for(options);
  const checkpoint::Model model = checkpoint::read_model(options.checkpoint);
  RunInput input = read_input(options.input, model, model.moe_layer(options.layer));
  checkpoint::Checkpoint tensors(checkpoint::folder_of(options.checkpoint));
  check_output(options, tensors);
  checkpoint::LayerPlan plan = checkpoint::plan_layer(model, tensors, options.layer);
  const std::vector<Array> weights = checkpoint::load_arrays(plan);

  plan.layer.has_router = !input.routing;
  Staging staging(static_cast<wd_device>(context.device));
  const checkpoint::BoundBlock bound(model, plan.layer, weights,
                                     [&](const Array& array) { return staging.send(array); });
  const Array output("output", Dtype::kBF16, input.hidden_states.shape());
  const Routing routing = input.routing ? std::move(*input.routing) : Routing(output.shape()[0], model.top_k);
  forward(context, bound.block(), staging, input.hidden_states, routing, output);
  write_output(options.output, output, routing);

  // Last, so that a run which fails prints its error alone.
  for (const std::string& notice : input.notices) notify(notice);
  for (const std::string& notice : plan.notices) notify(notice);
  return 0;
}

Action declare(Arguments& arguments) {
  const auto options = std::make_shared<Options>();
  arguments.add("CHECKPOINT_DIR", options->checkpoint, "A Hugging Face checkpoint: config.json and safetensors files");
  arguments.add_required("--layer", options->layer, "The decoder layer, from 0");
  arguments.add_required("--input", options->input,
                         "A safetensors file with hidden_states [T,H]; topk_ids and topk_weights replace the router");
  arguments.add_required("--output", options->output, "The safetensors file to write: output, topk_ids, topk_weights");
  arguments.add("--device", options->device, "auto is the GPU if there is one", {"auto", "cpu", "cuda"});
  arguments.add("--kernel", options->kernel, "The GPU's design", {"auto", "scalar", "tile", "grouped"});
  arguments.add("--threads", options->threads, "CPU threads; every core by default");
  return [options] { return run(*options); };
}

const Command kRun("run", "Run one layer's MoE block from a checkpoint", declare);

}  // namespace
}  // namespace wd::cli
