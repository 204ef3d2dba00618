#include <algorithm>
#include <iostream>
#include <memory>

#include "bench/options.h"
#include "bench/report.h"
#include "command/command.h"
#include "layer_arguments.h"
#include "measure/floor.h"

namespace wd {
namespace {

struct Request {
  bench::Options options;
  bool json = false;
};

std::unique_ptr<measure::Device> open_device(const bench::Settings& settings) {
  return settings.device == WD_DEVICE_CUDA ? measure::open_cuda() : measure::open_cpu(settings.threads);
}

void explain_busy_rows() {
  std::cerr << "warpdecode: other processes took the cores during the rows marked busy, so their times and floors are "
               "too high; run again when the machine is idle, or with fewer --threads\n";
}

int run_steps(const Request& request) {
  const bench::StepSettings settings = bench::step_settings_of(request.options);
  std::vector<bench::StepModel> models;
  for (const bench::Layer& layer : bench::layers_of(request.options)) {
    models.push_back(bench::step_model_of(request.options, layer));
  }
  const auto device = open_device(settings);
  std::ostream& table = request.json ? std::cerr : std::cout;
  table << device->name() << "\n" << std::flush;
  // Once, and first: just after a model has been freed, an H100 reads a sixth slower.
  const double bytes_per_second = measure::read_ceiling(*device);
  const bool busy_for_floor = device->was_busy();
  std::vector<bench::StepRow> rows;
  for (const bench::StepModel& model : models) {
    const size_t first = rows.size();
    bench::run_step(*device, model, settings, bytes_per_second, [&](bench::StepRow row) {
      row.busy |= busy_for_floor;
      table << (rows.size() == first ? bench::table_heading(row) : "") << bench::table_line(row) << std::flush;
      rows.push_back(row);
    });
  }
  if (request.json) std::cout << bench::json_report(device->name(), settings, rows);
  if (std::ranges::any_of(rows, &bench::StepRow::busy)) explain_busy_rows();
  if (std::ranges::all_of(rows, [](const bench::StepRow& row) { return row.passed.value_or(true); })) return 0;
  std::cerr << "warpdecode: in the rows marked FAILED the logits are not finite, or change when launches overlap\n";
  return 1;
}

int run_bench(const Request& request) {
  if (request.options.step) return run_steps(request);
  const std::vector<bench::Layer> layers = bench::layers_of(request.options);
  const bench::Settings settings = bench::settings_of(request.options);
  const auto device = open_device(settings);

  // The table grows a row at a time, and so shows the progress.
  std::ostream& table = request.json ? std::cerr : std::cout;
  table << device->name() << "\n";
  std::vector<bench::Row> rows;
  for (const bench::Layer& layer : layers) {
    table << bench::table_heading(layer, settings) << std::flush;
    bench::run(*device, layer, settings, [&](const bench::Row& row) {
      table << bench::table_line(row) << std::flush;
      rows.push_back(row);
    });
  }
  if (request.json) std::cout << bench::json_report(device->name(), settings, rows);
  if (std::ranges::any_of(rows, [](const bench::Row& row) { return row.timing && row.timing->busy; }))
    explain_busy_rows();
  if (bench::succeeded(rows)) return 0;
  std::cerr << "warpdecode: the rows marked FAILED or refused did not pass\n";
  return 1;
}

Action declare(Arguments& arguments) {
  auto request = std::make_shared<Request>();
  bench::Options& options = request->options;
  declare_layer(arguments, options);
  arguments.add("--block", options.block, "Include the router and the shared expert");
  arguments.add("--route", options.route, "Time the router alone, against the floor of its own bytes");
  arguments.add("--step", options.step, "Time a whole decode step, from the embedding to the argmax");
  arguments.add("--context", options.contexts, "With --step: a list of the sequences' lengths");
  arguments.add("--dense-format", options.dense_format,
                "With --step: of attention and dense MLPs (default: the model's own)");
  arguments.add("--layers", options.layers, "With --step: how many (default: as many as fit)");
  arguments.add("--tokens", options.tokens, "A list of batch sizes");
  arguments.add("--routing", options.routings, "uniform, skewed (Zipf, exponent 1) or both");
  arguments.add("--device", options.device, "auto, cpu or cuda");
  arguments.add("--kernel", options.kernels, "A list of auto, scalar, tile, grouped");
  arguments.add("--tuning", options.tunings, "Launch parameters, \"name=value,...\"; repeat it for a row of each");
  arguments.add("--overlap-launch", options.overlap_launch, "Use programmatic dependent launch, for the floor too");
  arguments.add("--batch-invariant", options.batch_invariant,
                "off, on or both: keeps a token's bits the same in any batch");
  arguments.add("--threads", options.threads, "CPU threads (default: every core)");
  arguments.add("--replays", options.replays, "Times to take the median of (default: 7 on a GPU, 3 on the CPU)");
  arguments.add("--seed", options.seed, "Of the weights, tokens and routing");
  arguments.add("--no-check", options.no_check, "Skip the comparison with float64");
  arguments.add("--json", request->json, "Print JSON, and send the table to stderr");
  return [request] { return run_bench(*request); };
}

const Command kBench("bench", "Time a layer or a whole step against the memory floor, and check its output", declare);

}  // namespace
}  // namespace wd
