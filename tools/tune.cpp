#include <algorithm>
#include <iostream>
#include <memory>

#include "api/tuning_file.h"
#include "base/error.h"
#include "bench/options.h"
#include "bench/succeed.h"
#include "checkpoint/file.h"
#include "command/command.h"
#include "format/formats.h"
#include "layer_arguments.h"
#include "ops/moe/block.h"
#include "tune/space.h"
#include "tune/stopwatch.h"

namespace wd {
namespace {

struct Request {
  bench::Options options;
  std::string table;
  std::vector<std::string> runs;
  std::vector<std::string> prefixes;
};

std::vector<int> batch_sizes(const bench::Options& options) {
  std::vector<int> sizes = bench::settings_of(options).tokens;
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  require(sizes.back() <= kMaxChunkTokens, "--tokens has {}; a launch takes at most {}", sizes.back(), kMaxChunkTokens);
  return sizes;
}

tune::Space space_of(const Request& request) {
  tune::Space space{tune::knobs_named(request.prefixes), {}, tune::designs_named(request.prefixes)};
  for (const std::string& run : request.runs)
    std::ranges::copy(tune::winners_in(run), std::back_inserter(space.starts));
  return space;
}

void show(const tune::Finding& found) {
  std::cout << fmt::format("{:>3} to {:<3} {:10.1f} {:10.1f}  {}\n", found.fewest_tokens, found.most_tokens,
                           found.planner_microseconds, found.microseconds,
                           found.tuning ? tuning_text(*found.tuning) : "the planner's own")
            << std::flush;
}

int run_tune(const Request& request) {
  const std::vector<bench::Layer> layers = bench::layers_of(request.options);
  const std::vector<int> sizes = batch_sizes(request.options);
  const tune::Space space = space_of(request);
  TuningTable table = checkpoint::is_listed(request.table) ? read_tuning_table(request.table) : TuningTable{};
  checkpoint::check_writable(request.table);
  if (wd_check_cuda() != WD_OK)
    fail(ErrorKind::kUnsupported, "launch parameters are a GPU's, and none was found: {}", wd_last_error());
  bench::succeed(wd_load_tuning_table(nullptr));  // forgets a bad WD_TUNING_TABLE, which may be the file to be made
  use_tuning_table({});

  const auto device = measure::open_cuda();
  for (const auto& [name, model] : layers) {
    const wd_experts& experts = model.experts;
    const FormatInfo& format = format_info(experts.format);
    const TunedLayer layer{experts.hidden, experts.intermediate, experts.num_experts, model.top_k, format.id};
    std::cout << fmt::format("{}, {}, on {}\n    tokens planner us   tuned us  tuning\n", name, format.name,
                             device->name());
    const tune::Stopwatch stopwatch = tune::stopwatch_for(*device, WD_DEVICE_CUDA, model);
    int covered = 0;
    for (const int tokens : sizes) {
      const int fewest = std::max(covered, tokens / 2) + 1;
      const tune::Finding found = tune::search(space, fewest, tokens, stopwatch);
      show(found);
      make_room_for({device->name(), layer, fewest, tokens, {}}, table);
      if (found.tuning) table.push_back({device->name(), layer, found.fewest_tokens, tokens, *found.tuning});
      const std::string text = tuning_table_text(table);
      checkpoint::write_atomically(request.table, std::array{std::string_view(text)});
      covered = tokens;
    }
  }
  return 0;
}

Action declare(Arguments& arguments) {
  auto request = std::make_shared<Request>();
  bench::Options& options = request->options;
  declare_layer(arguments, options);
  arguments.add_required("--table", request->table, "The tuning table to make, or to bring up to date");
  arguments.add("--from", request->runs,
                "A warpforge run, or a winner's source, whose settings the search starts from");
  arguments.add("--tokens", options.tokens, "A list of batch sizes; each also stands for those down to half of it");
  arguments.add("--vary", request->prefixes, "Vary only the launch parameters whose names start so, or the design");
  return [request] { return run_tune(*request); };
}

const Command kTune("tune", "Search for this GPU's best designs and launch parameters, and put them in a tuning table",
                    declare);

}  // namespace
}  // namespace wd
