#include "bench/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace wd::bench {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kReportVersion = 1;

double terabytes_per_second(const Timing& timing) { return timing.bytes / timing.microseconds * 1e-6; }

std::string accuracy_columns(const std::optional<Accuracy>& accuracy) {
  if (!accuracy) return fmt::format("{:>9} {:>10}", "-", "-");
  return fmt::format("{:9.2e} {:10.7f}{}", accuracy->relative_l2, accuracy->cosine,
                     accuracy->passes() ? "" : " FAILED");
}

// Other processes slow a call and its floor by different amounts, so the ratio would mean nothing.
std::string ratio_column(double time, double floor, bool busy) {
  return busy ? fmt::format("{:>8}", "busy") : fmt::format("{:8.3f}", time / floor);
}

std::string plan_words(const wd_plan& plan) {
  if (plan.name == nullptr) return "";
  return plan.unmet == nullptr ? fmt::format(": {}", plan.name) : fmt::format(": {}, since {}", plan.name, plan.unmet);
}

const char* scope_name(const Settings& settings) {
  if (settings.router_alone) return "router alone";
  return settings.whole_block ? "whole block" : "routing supplied";
}

std::string variant_name(const Variant& variant) {
  return kKernelNames.at(variant.kernel) + (variant.tuning.empty() ? "" : " " + variant.tuning) +
         (variant.batch_invariant ? " invariant" : "");
}

std::string text_of(const Json& report) { return report.dump(1, ' ', false, Json::error_handler_t::replace) + "\n"; }

Json json_of(const StepRow& row) {
  Json json{{"model", row.model.name},
            {"layers", row.layers},
            {"model_layers", row.model.decoder.layers},
            {"format", wd_format_name(row.model.blocks.experts.format)},
            {"dense_format", wd_format_name(row.model.decoder.format.format)},
            {"head_format", wd_format_name(row.model.head_format)},
            {"tokens", row.tokens},
            {"context", row.context},
            {"kernel", kKernelNames.at(row.variant.kernel)},
            {"tuning", row.variant.tuning},
            {"batch_invariant", row.variant.batch_invariant},
            {"distinct_experts", row.distinct_experts},
            {"bytes", row.bytes},
            {"milliseconds", row.milliseconds},
            {"spread", row.spread},
            {"floor_milliseconds", row.floor_milliseconds}};
  if (row.busy) json["busy"] = true;
  if (row.passed) json["passed"] = *row.passed;
  return json;
}

Json json_of(const Row& row) {
  const wd_experts& experts = row.layer.model.experts;
  Json json{{"model", row.layer.name},
            {"hidden", experts.hidden},
            {"intermediate", experts.intermediate},
            {"experts", experts.num_experts},
            {"top_k", row.layer.model.top_k},
            {"format", wd_format_name(experts.format)},
            {"group_size", experts.group_size},
            {"routing", routing_name(row.routing)},
            {"tokens", row.tokens},
            {"kernel", kKernelNames.at(row.variant.kernel)},
            {"tuning", row.variant.tuning}};
  if (row.plan.name != nullptr) json["plan"] = row.plan.name;
  if (row.plan.unmet != nullptr) json["unmet"] = row.plan.unmet;
  if (row.variant.batch_invariant) json["batch_invariant"] = true;
  if (row.timing) {
    json["microseconds"] = row.timing->microseconds;
    json["spread"] = row.timing->spread;
    json["floor_microseconds"] = row.timing->floor_microseconds;
    if (row.timing->router_microseconds) json["router_microseconds"] = *row.timing->router_microseconds;
    json["bytes"] = row.timing->bytes;
    json["terabytes_per_second"] = terabytes_per_second(*row.timing);
    json["calls"] = row.timing->calls;
    json["layers"] = row.timing->layers;
    json["cold"] = row.timing->cold;
    if (row.timing->busy) json["busy"] = true;
  } else {
    json["refused"] = row.refusal;
  }
  if (row.accuracy) {
    json["relative_l2"] = row.accuracy->relative_l2;
    json["cosine"] = row.accuracy->cosine;
    json["passed"] = row.accuracy->passes();
  }
  return json;
}

}  // namespace

std::string table_heading(const Layer& layer, const Settings& settings) {
  const wd_experts& experts = layer.model.experts;
  return fmt::format("\n{} {}: H {}, I {}, {} experts, top-{}, {}\n", layer.name, wd_format_name(experts.format),
                     experts.hidden, experts.intermediate, experts.num_experts, layer.model.top_k,
                     scope_name(settings)) +
         fmt::format("{:<7} {:>6} {:>8} {:>9} {:>6} {:>9} {:>8} {:>9} {:>10}{}  kernel\n", "routing", "tokens", "MB",
                     "us", "TB/s", "floor us", "x floor", "L2 error", "cosine",
                     settings.whole_block ? " router us" : "");
}

std::string table_line(const Row& row) {
  const std::string start = fmt::format("{:<7} {:6}", routing_name(row.routing), row.tokens);
  const std::string variant = variant_name(row.variant) + plan_words(row.plan);
  if (!row.timing) return fmt::format("{}  {} refused: {}\n", start, variant, row.refusal);
  const Timing& timing = *row.timing;
  const std::string router = timing.router_microseconds ? fmt::format(" {:9.1f}", *timing.router_microseconds) : "";
  return fmt::format("{} {:8.1f} {:9.1f} {:6.3f} {:9.1f} {} {}{}  {}{}\n", start, timing.bytes * 1e-6,
                     timing.microseconds, terabytes_per_second(timing), timing.floor_microseconds,
                     ratio_column(timing.microseconds, timing.floor_microseconds, timing.busy),
                     accuracy_columns(row.accuracy), router, variant,
                     timing.cold ? "" : " (too small to be kept out of the cache)");
}

std::string json_report(const std::string& device_name, const Settings& settings, const std::vector<Row>& rows) {
  Json report{{"version", kReportVersion},
              {"warpdecode", wd_version()},
              {"device", device_name},
              {"block", settings.whole_block},
              {"route", settings.router_alone},
              {"overlap_launch", settings.overlap_launch},
              {"replays", settings.repeats.replays},
              {"seed", settings.seed},
              {"rows", Json::array()}};
  if (!settings.weights_file.empty()) report["weights"] = settings.weights_file;
  for (const Row& row : rows) report["rows"].push_back(json_of(row));
  return text_of(report);
}

std::string table_heading(const StepRow& first_row) {
  const StepModel& model = first_row.model;
  return fmt::format("\n{}, a whole step through {} of {} layers: experts {}, attention {}, head {}\n", model.name,
                     first_row.layers, model.decoder.layers, wd_format_name(model.blocks.experts.format),
                     wd_format_name(model.decoder.format.format), wd_format_name(model.head_format)) +
         fmt::format("{:>6} {:>8} {:>8} {:>8} {:>9} {:>9} {:>9} {:>8}  kernel\n", "tokens", "context", "experts", "GB",
                     "tokens/s", "ms", "floor ms", "x floor");
}

std::string table_line(const StepRow& row) {
  return fmt::format("{:6} {:8} {:8.1f} {:8.3f} {:9.1f} {:9.3f} {:9.3f} {}  {}{}\n", row.tokens, row.context,
                     row.distinct_experts, row.bytes * 1e-9, 1e3 * row.tokens / row.milliseconds, row.milliseconds,
                     row.floor_milliseconds, ratio_column(row.milliseconds, row.floor_milliseconds, row.busy),
                     variant_name(row.variant), row.passed.value_or(true) ? "" : " FAILED");
}

std::string json_report(const std::string& device_name, const Settings& settings, const std::vector<StepRow>& rows) {
  Json report{
      {"version", kReportVersion},           {"warpdecode", wd_version()}, {"device", device_name}, {"step", true},
      {"replays", settings.repeats.replays}, {"seed", settings.seed},      {"rows", Json::array()}};
  for (const StepRow& row : rows) report["rows"].push_back(json_of(row));
  return text_of(report);
}

}  // namespace wd::bench
