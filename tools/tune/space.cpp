#include "tune/space.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "checkpoint/file.h"

namespace wd::tune {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxSourceBytes = int64_t{16} << 20;

// From lines such as "constexpr int warps = 8;  // tune: kAuto 8 16". Empty for a kernel that is not the library's.
std::optional<Tuning> settings_in(const fs::path& file) {
  std::optional<Tuning> tuning;
  std::istringstream lines(checkpoint::read_file(file, kMaxSourceBytes));
  for (std::string line; std::getline(lines, line);) {
    std::ranges::replace_if(line, [](char letter) { return letter == '=' || letter == ';'; }, ' ');
    std::array<std::string, 6> words;
    std::istringstream(line) >> words[0] >> words[1] >> words[2] >> words[3] >> words[4] >> words[5];
    const auto knob = std::ranges::find(tuning_knobs(), words[2], &Knob::name);
    if (words[0] != "constexpr" || words[5] != "tune:" || knob == tuning_knobs().end()) continue;
    if (!tuning) tuning.emplace();
    const std::string& text = words[3];
    if (text == "kAuto" || knob->changes_bits) continue;
    int value = -1;
    const bool is_number =
        std::from_chars(text.data(), text.data() + text.size(), value).ptr == text.data() + text.size();
    require(is_number && value >= knob->lowest && value <= knob->highest, "{}: {} must be kAuto, or from {} to {}",
            file.string(), knob->name, knob->lowest, knob->highest);
    (*tuning).*knob->field = value;
  }
  return tuning;
}

std::vector<fs::path> sources_in(const fs::path& place) {
  if (!fs::is_directory(place)) return {place};
  require(fs::is_directory(place / "best"), "{} has no best/ folder, so it is not a warpforge run with a result",
          place.string());
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(place / "best")) {
    if (entry.path().extension() == ".cu") files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::vector<Knob> knobs_named(const std::vector<std::string>& prefixes) {
  const auto fits = [](const Knob& knob, const std::string& prefix) {
    return !knob.changes_bits && knob.name.starts_with(prefix);
  };
  for (const std::string& prefix : prefixes) {
    require(
        prefix == "design" || std::ranges::any_of(tuning_knobs(), [&](const Knob& knob) { return fits(knob, prefix); }),
        "--vary has '{}'; no launch parameter that keeps the output's bits starts so", prefix);
  }
  std::vector<Knob> knobs;
  for (const Knob& knob : tuning_knobs()) {
    const bool named = std::ranges::any_of(prefixes, [&](const std::string& prefix) { return fits(knob, prefix); });
    if (named || (prefixes.empty() && !knob.changes_bits)) knobs.push_back(knob);
  }
  return knobs;
}

std::vector<Design> designs_named(const std::vector<std::string>& prefixes) {
  if (!prefixes.empty() && std::ranges::find(prefixes, "design") == prefixes.end()) return {};
  return {Design::kTile, Design::kRing, Design::kGrouped};
}

std::vector<Tuning> winners_in(const fs::path& place) {
  std::vector<Tuning> winners;
  for (const fs::path& file : sources_in(place)) {
    if (const std::optional<Tuning> tuning = settings_in(file)) winners.push_back(*tuning);
  }
  require(!winners.empty(), "{} holds no kernel that sets the library's launch parameters", place.string());
  return winners;
}

}  // namespace wd::tune
