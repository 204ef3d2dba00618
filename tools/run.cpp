// warpdecode run: one layer's MoE block on the tensors of a file.
#include <warpdecode/warpdecode.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "bench/report.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/load.h"
#include "command/command.h"
#include "cuda/runtime/device.h"
#include "device_choice.h"
#include "messages.h"
#include "progress.h"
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

void check_output(const Options& options, const std::filesystem::path& given, const checkpoint::Checkpoint& tensors) {
  const auto is = [&](const std::filesystem::path& path) {
    std::error_code error;
    return std::filesystem::equivalent(options.output, path, error);
  };
  require(!is(options.input), "--output {} is the input file", options.output);
  bool is_config = given != tensors.folder() && is(given);
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(tensors.folder(), error)) {
    is_config = is_config || (entry.path().extension() == ".json" && is(entry.path()));
  }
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

// While one lives, a signal to stop waits, so that it leaves no draft of the output behind.
class DeferredSignals {
 public:
  DeferredSignals() {
    for (size_t index = 0; index < kSignals.size(); ++index) {
      previous_[index] = std::signal(kSignals[index], [](int number) { received = number; });
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (size_t index = 0; index < kSignals.size(); ++index) std::signal(kSignals[index], previous_[index]);
    if (received != 0) std::raise(received);
  }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGQUIT};
  static inline volatile std::sig_atomic_t received = 0;
  std::array<void (*)(int), kSignals.size()> previous_{};
};

std::vector<Array> load(const checkpoint::LayerPlan& plan) {
  Progress progress(fmt::format("loading layer {}", plan.layer.index));
  return checkpoint::load_arrays(plan, [&](int64_t done, int64_t total) { progress.show(done, total); });
}

void write_output(const std::string& path, const Array& output, const Routing& routing) {
  std::vector<checkpoint::OutputTensor> tensors;
  for (const Array* array : {&output, &routing.ids, &routing.weights}) {
    tensors.push_back({array->name(), array->dtype(), array->shape(), array->data()});
  }
  std::signal(SIGXFSZ, SIG_IGN);  // past a file-size limit, fail and remove the draft instead of dying
  const DeferredSignals deferred;
  checkpoint::write_safetensors(path, tensors);
}

int run(const Options& options) {
  const wd_context context = context_for(options);
  const std::filesystem::path path = checkpoint::locate(options.checkpoint);
  const checkpoint::Model model = checkpoint::read_model(path);
  RunInput input = read_input(options.input, model, model.moe_layer(options.layer));
  checkpoint::Checkpoint tensors(checkpoint::folder_of(path));
  check_output(options, path, tensors);
  checkpoint::LayerPlan plan = checkpoint::plan_layer(model, tensors, options.layer);
  note_stray_ids(input, plan.layer.experts.count);
  const std::vector<Array> weights = load(plan);

  plan.layer.has_router = !input.routing;
  Staging staging(static_cast<wd_device>(context.device));
  const checkpoint::BoundBlock bound(model, plan.layer, weights,
                                     [&](const Array& array) { return staging.send(array); });
  const Array output("output", Dtype::kBF16, input.hidden_states.shape());
  const Routing routing = input.routing ? std::move(*input.routing) : Routing(output.shape()[0], plan.layer.top_k);
  forward(context, bound.block(), staging, input.hidden_states, routing, output);
  write_output(options.output, output, routing);

  // Last, so that a run which fails prints its error alone.
  for (const std::string& notice : input.notices) notify(notice);
  for (const std::string& notice : plan.notices) notify(notice);
  return 0;
}

Action declare(Arguments& arguments) {
  const auto options = std::make_shared<Options>();
  arguments.add("CHECKPOINT_DIR", options->checkpoint,
                "A Hugging Face checkpoint: its folder, or its name if it is in the local cache");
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
