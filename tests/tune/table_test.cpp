#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "api/tuning_file.h"
#include "base/error.h"
#include "format/formats.h"
#include "tune/knobs.h"

namespace wd::tune {
namespace {

using testing::HasSubstr;

constexpr TunedLayer kLayer{2048, 768, 128, 8, WD_FORMAT_FP8_BLOCK};

std::string_view card() { return "Card 1"; }
std::string_view other_card() { return "Card 10"; }

Tuning marked(int mark) { return with(wide_knob(0), wide_knob(0).lowest + mark); }
TuningEntry entry(int fewest, int most, int mark) { return {"Card 1", kLayer, fewest, most, marked(mark)}; }

std::string looked_up(int tokens, const TunedLayer& layer = kLayer, std::string_view (*name)() = card) {
  ExpertsStep step{};
  step.experts.hidden = layer.hidden;
  step.experts.intermediate = layer.intermediate;
  step.experts.count = layer.experts;
  step.experts.format = layer.format;
  step.top_k = layer.top_k;
  step.tokens = tokens;
  return tuning_text(tabled_tuning(step, name));
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string refusal_of(const std::string& text) {
  try {
    parse_tuning_table(text, "t.json");
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(TuningTable, AnEntryServesOnlyItsCardLayerAndTokens) {
  use_tuning_table({entry(3, 4, 1), entry(4, 8, 2)});
  EXPECT_EQ(looked_up(2), "");
  EXPECT_EQ(looked_up(3), tuning_text(marked(1)));
  EXPECT_EQ(looked_up(4), tuning_text(marked(1)));
  EXPECT_EQ(looked_up(8), tuning_text(marked(2)));
  EXPECT_EQ(looked_up(9), "");
  EXPECT_EQ(looked_up(4, kLayer, other_card), "");
  for (int TunedLayer::* size :
       {&TunedLayer::hidden, &TunedLayer::intermediate, &TunedLayer::experts, &TunedLayer::top_k}) {
    TunedLayer other = kLayer;
    other.*size *= 2;
    EXPECT_EQ(looked_up(4, other), "");
  }
  EXPECT_EQ(looked_up(4, {2048, 768, 128, 8, WD_FORMAT_MXFP8}), "");
}

TEST(TuningTable, TheNewestEntryHoldsAfterAnyUpdatesAndARoundTrip) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed,cert-msc32-c,cert-msc51-cpp)
  TuningTable table;
  std::array<std::string, 65> expected;
  for (int update = 0; update < 100; ++update) {
    const int fewest = 1 + static_cast<int>(random() % 64);
    const int most = std::min(64, fewest + static_cast<int>(random() % 12));
    const TuningEntry added = entry(fewest, most, update % 5);
    make_room_for(added, table);
    table.push_back(added);
    std::fill(expected.begin() + fewest, expected.begin() + most + 1, tuning_text(added.tuning));
    use_tuning_table(parse_tuning_table(tuning_table_text(table), "t.json"));
    for (int tokens = 1; tokens <= 64; ++tokens) ASSERT_EQ(looked_up(tokens), expected.at(tokens));
  }
}

TEST(TuningFile, KeepsEveryFormatAndLaunchParameter) {
  Tuning tuning;
  for (const Knob& knob : knobs_named({})) tuning.*knob.field = knob.highest;
  for (const FormatInfo& format : all_formats()) {
    const TuningTable read = parse_tuning_table(tuning_table_text({{"A", {8, 16, 2, 1, format.id}, 1, 1, tuning}}), "");
    EXPECT_EQ(read.at(0).layer, (TunedLayer{8, 16, 2, 1, format.id}));
    EXPECT_EQ(tuning_text(parse_tuning(tuning_text(read.at(0).tuning).c_str())), tuning_text(tuning));
  }
}

TEST(TuningFile, OpensAsTheFirstReleaseWroteItAndMayNameADesign) {
  const std::string released = R"({
  "version": 1,
  "entries": [
    {"card": "Card 1", "hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8,
     "format": "fp8", "tokens": [3, 4], "tuning": {"prefetch": 4, "head": 8, "ring_claim": 2}}
  ]
}
)";
  EXPECT_EQ(tuning_table_text(parse_tuning_table(released, "t.json")), released);
  const std::string with_design = replaced(released, R"("tuning")", R"("design": "ring", "tuning")");
  EXPECT_EQ(tuning_table_text(parse_tuning_table(with_design, "t.json")), with_design);
  use_tuning_table(parse_tuning_table(replaced(released, R"("tuning")", R"("design": "grouped", "note")"), "t.json"));
  EXPECT_EQ(looked_up(4), "grouped");
  EXPECT_THAT(refusal_of(replaced(with_design, "ring", "rink")), HasSubstr("it must be scalar, tile, ring or grouped"));
}

TEST(TuningFile, IsReadAsEditorsSaveIt) {
  const std::string text = tuning_table_text({entry(3, 4, 1)});
  std::string windows = "\xff\xfe";
  for (const char letter : text) windows += letter == '\n' ? std::string("\r\0\n\0", 4) : std::string{letter, '\0'};
  for (const std::string& saved : {windows, "\xef\xbb\xbf" + text, replaced(text, "2048", "2048.0"),
                                   replaced(text, "Card 1", " Card 1 "), replaced(text, "{", R"({"note": "mine",)")}) {
    EXPECT_EQ(tuning_table_text(parse_tuning_table(saved, "t.json")), text);
  }
}

TEST(TuningFile, NamesWhatItRefuses) {
  const std::string text = tuning_table_text({entry(3, 4, 1)});
  const std::string name(wide_knob(0).name);
  const std::vector<std::pair<std::string, std::string>> faults{
      {"", "t.json: is not valid JSON"},
      {R"({"version": 1})", "entries is missing"},
      {R"({"version": 2, "rows": []})", "version is 2; this library reads version 1"},
      {replaced(text, "top_k", "topk"), "entries[0].topk is 8; there is no such field"},
      {replaced(text, "fp8", "fp9"), "entries[0].format is \"fp9\"; it must be one of bf16"},
      {replaced(text, "Card 1", ""), "entries[0].card"},
      {replaced(text, "[3, 4]", "[3]"), "it must be [fewest, most]"},
      {replaced(text, "[3, 4]", "[4, 3]"), "tokens[1] is 3; it must be a whole number from 4 to 64"},
      {replaced(text, name, "wraps"), "tuning.wraps"},
      {replaced(text, name, knob_that_changes_bits().name), "it would change the output's bits"},
      {tuning_table_text({entry(3, 4, 1 << 20)}), name + " is "},
      {tuning_table_text({entry(3, 4, 1), entry(4, 8, 1)}), "entries[1].tokens is [4,8]; entries[0] has some"},
      {tuning_table_text(TuningTable(kMaxTuningEntries + 1, entry(1, 1, 0))), "at most 4096"}};
  for (const auto& [bad, reason] : faults) EXPECT_THAT(refusal_of(bad), HasSubstr(reason));
}

TEST(TuningFile, ABadOneLeavesTheLoadedTableInPlace) {
  const std::string path = testing::TempDir() + "/wd-tuning-" + std::to_string(std::random_device()()) + ".json";
  std::ofstream(path) << tuning_table_text({entry(3, 4, 1)});
  ASSERT_EQ(wd_load_tuning_table(path.c_str()), WD_OK);
  std::filesystem::remove(path);
  EXPECT_EQ(wd_load_tuning_table(path.c_str()), WD_BAD_FILE);
  EXPECT_THAT(wd_last_error(), HasSubstr(path));
  EXPECT_EQ(looked_up(4), tuning_text(marked(1)));
  EXPECT_EQ(wd_load_tuning_table(nullptr), WD_OK) << wd_last_error();  // which also reads the built-in table
  EXPECT_EQ(looked_up(4), "");
}

}  // namespace
}  // namespace wd::tune
