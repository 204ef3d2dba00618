#include "api/tuning_file.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/file.h"
#include "format/formats.h"
#include "ops/moe/block.h"

namespace wd {
namespace {

using checkpoint::Config;

constexpr int kVersion = 1;
constexpr int64_t kMaxFileBytes = int64_t{4} << 20;

// A misspelt field must not pass for an absent one. "note" is for the reader.
void refuse_other_fields(const Config& object, std::initializer_list<std::string_view> fields) {
  for (const std::string& key : object.keys()) {
    if (key != "note" && std::ranges::find(fields, key) == fields.end()) object[key].reject("there is no such field");
  }
}

std::string trimmed_text(const Config& value) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::string text = value.text();
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

std::string card_of(const Config& value) {
  const std::string name = trimmed_text(value);
  const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\'; };
  if (name.empty() || !std::ranges::all_of(name, is_plain))
    value.reject("it must be a GPU's name, as nvidia-smi -L gives it");
  return name;
}

wd_format format_of(const Config& value) {
  const auto found = std::ranges::find(all_formats(), trimmed_text(value), &FormatInfo::name);
  if (found == all_formats().end()) value.reject("it must be one of " + format_names());
  return found->id;
}

Design design_of(const Config& value) {
  const auto* found = std::ranges::find(kDesignNames, trimmed_text(value));
  if (found == kDesignNames.end()) value.reject("it must be scalar, tile, ring or grouped");
  return static_cast<Design>(found - kDesignNames.begin());
}

Tuning tuning_of(const Config& entry) {
  Tuning tuning;
  if (entry["design"].present()) tuning.design = design_of(entry["design"]);
  const Config object = entry["tuning"];
  if (!object.present() && !tuning.design) object.reject("it must be an object of launch parameters");
  for (const std::string& name : object.keys()) {
    const auto knob = std::ranges::find(tuning_knobs(), name, &Knob::name);
    if (knob == tuning_knobs().end()) object[name].reject("this version has no such launch parameter");
    if (knob->changes_bits) object[name].reject("it would change the output's bits, so only a call may set it");
    tuning.*knob->field = object[name].integer(knob->lowest, knob->highest);
  }
  return tuning;
}

TuningEntry entry_of(const Config& entry) {
  refuse_other_fields(entry,
                      {"card", "hidden", "intermediate", "experts", "top_k", "format", "tokens", "design", "tuning"});
  const std::vector<Config> tokens = entry["tokens"].items();
  if (tokens.size() != 2) entry["tokens"].reject("it must be [fewest, most]");
  const int fewest_tokens = tokens[0].integer(1, kMaxChunkTokens);
  return {.card = card_of(entry["card"]),
          .layer = {.hidden = entry["hidden"].integer(1, WD_MAX_WIDTH),
                    .intermediate = entry["intermediate"].integer(1, WD_MAX_WIDTH),
                    .experts = entry["experts"].integer(1, WD_MAX_EXPERTS),
                    .top_k = entry["top_k"].integer(1, WD_MAX_TOP_K),
                    .format = format_of(entry["format"])},
          .fewest_tokens = fewest_tokens,
          .most_tokens = tokens[1].integer(fewest_tokens, kMaxChunkTokens),
          .tuning = tuning_of(entry)};
}

std::string joined_settings(const Tuning& tuning, fmt::format_string<std::string_view, int> form, const char* gap) {
  std::string text;
  for (const Knob& knob : tuning_knobs()) {
    const std::optional<int>& value = tuning.*knob.field;
    if (value) text += (text.empty() ? "" : gap) + fmt::format(form, std::string_view(knob.name), int{*value});
  }
  return text;
}

std::string entry_text(const TuningEntry& entry) {
  const TunedLayer& layer = entry.layer;
  const std::optional<Design> design = entry.tuning.design;
  return fmt::format(R"(    {{"card": "{}", "hidden": {}, "intermediate": {}, "experts": {}, "top_k": {},
     "format": "{}", "tokens": [{}, {}], {}"tuning": {{{}}}}})",
                     entry.card, layer.hidden, layer.intermediate, layer.experts, layer.top_k,
                     format_info(layer.format).name, entry.fewest_tokens, entry.most_tokens,
                     design ? fmt::format(R"("design": "{}", )", design_name(*design)) : "",
                     joined_settings(entry.tuning, R"("{}": {})", ", "));
}

}  // namespace

TuningTable parse_tuning_table(std::string text, std::string file) {
  const Config root = Config::parse(std::move(text), std::move(file));
  const Config version = root["version"];
  if (version.integer(1, std::numeric_limits<int>::max()) != kVersion) {
    version.unsupported(fmt::format("this library reads version {}", kVersion));
  }
  refuse_other_fields(root, {"version", "entries"});
  const std::vector<Config> entries = root["entries"].items();
  if (!root["entries"].present() || entries.size() > kMaxTuningEntries) {
    root["entries"].reject(fmt::format("it must be a list of at most {}", kMaxTuningEntries));
  }
  TuningTable table;
  for (const Config& written : entries) {
    TuningEntry entry = entry_of(written);
    const auto rival = std::ranges::find_if(table, [&](const TuningEntry& other) { return other.overlaps(entry); });
    if (rival != table.end()) {
      written["tokens"].reject(
          fmt::format("entries[{}] has some of them, for this card and layer", rival - table.begin()));
    }
    table.push_back(std::move(entry));
  }
  return table;
}

TuningTable read_tuning_table(const std::filesystem::path& path) {
  return parse_tuning_table(checkpoint::read_file(path, kMaxFileBytes), path.string());
}

std::string tuning_table_text(const TuningTable& table) {
  std::string entries;
  for (const TuningEntry& entry : table) entries += (entries.empty() ? "\n" : ",\n") + entry_text(entry);
  return fmt::format("{{\n  \"version\": {},\n  \"entries\": [{}\n  ]\n}}\n", kVersion, entries);
}

std::string tuning_text(const Tuning& tuning) {
  const std::string settings = joined_settings(tuning, "{}={}", ",");
  return tuning.design ? design_name(*tuning.design) + (settings.empty() ? "" : " " + settings) : settings;
}

}  // namespace wd
