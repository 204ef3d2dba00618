#include "checkpoint/safetensors.h"

#include <array>
#include <filesystem>
#include <map>
#include <random>

#include "readers.h"
#include "refusal.h"

namespace wd::checkpoint {
namespace {

Tensors parse(const std::string& header) { return parse_header(header, 8 + std::ssize(header) + 64, "f"); }

std::string entry(const std::string& shape, const std::string& offsets, const std::string& name = "t") {
  return fmt::format(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":{}}})", name, shape, offsets);
}

TEST(Safetensors, ReadsEntriesInAnyOrderAndOfAnyType) {
  const std::string header = "{" + entry("[2,3]", "[8,32]") +
                             R"(,"__metadata__":{"a":"b"},"u":{"data_offsets":[0,3],"shape":[6],"dtype":"F4"}}   )";
  const Tensors tensors = parse(header);
  ASSERT_EQ(tensors.size(), 2U);
  EXPECT_EQ(tensors.at("t").shape, (Shape{2, 3}));
  EXPECT_EQ(tensors.at("t").offset, 8 + std::ssize(header) + 8);
  EXPECT_EQ(tensors.at("u").dtype, Dtype::kOther);
  EXPECT_TRUE(parse(R"({"__metadata__":null})").empty());
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const std::string deep = std::string(100'000, '[');
  const std::map<std::string, std::string> causes = {
      {entry("[4]", "[0,12]"), "tensor t has 12 bytes, but F32 [4] needs 16"},
      {entry("[4]", "[60,76]"), "12 bytes past the end"},
      {entry("[4]", "[16,0]"), "not a start and an end"},
      {entry("[4]", "[0]"), "not a start and an end"},
      {entry("[-4]", "[0,16]"), "'shape' that is not a size"},
      {entry("[4.0]", "[0,16]"), "'shape' that is not a size"},
      {entry("[1]", "[18446744073709551612,0]"), "'data_offsets' that is not a size"},
      {entry("[4294967296,4294967296]", "[0,0]"), "too many elements"},
      {entry("[0,4294967296,4294967296]", "[0,0]"), "too many elements"},
      {entry("[1,1,1,1,1,1,1,1,1]", "[0,4]"), "more than 8 dimensions"},
      {entry("4", "[0,16]"), "no list 'shape'"},
      {entry("[2]", "[0,8]") + "," + entry("[2]", "[8,16]"), "listed twice"},
      {entry("[2]", "[0,8]") + "," + entry("[2]", "[4,12]", "u"), "t and u overlap"},
      {R"("t":{"shape":[]})", "no dtype"},
      {R"("t":[])", "not described by an object"},
      {R"("t":null)", "not described by an object"},
      {R"("t":)", "not valid JSON"},
      {R"("t":{"shape":)" + deep, "more than 32 levels"},
      {R"("__metadata__":)" + deep, "more than 32 levels"},
  };
  for (const auto& cause : causes) EXPECT_THAT([&] { parse("{" + cause.first + "}"); }, refused_with(cause.second));
  EXPECT_THAT([] { parse("[]"); }, refused_with("not a JSON object"));
  EXPECT_THAT([] { parse(""); }, refused_with("not valid JSON"));
}

TEST(Safetensors, TheIndexGivesOnlyItsWeightMap) {
  std::map<std::string, std::string> shards;
  const auto read = [&](const char* text) {
    parse_index(text, "f", [&](const std::string& name, const std::string& shard) { shards[name] = shard; });
  };
  read(R"({"metadata":{"x":"y","z":[1]},"weight_map":{"a":"1","b":"2"},"more":{"c":"3"}})");
  EXPECT_EQ(shards, (std::map<std::string, std::string>{{"a", "1"}, {"b", "2"}}));
  EXPECT_THAT([&] { read(R"({"weight_map":{"a":7}})"); }, refused_with("the shard of a is not a name"));
}

std::string mutated(std::string text, std::mt19937& random) {
  constexpr std::array kWords = {"0", "-1", "64", "1e99", "9223372036854775808", "null", "[", "]", "{",
                                 "}", "\"", ",",  "\\"};
  for (size_t changes = 1 + random() % 3; changes > 0 && !text.empty(); --changes) {
    const size_t at = random() % text.size();
    const size_t digit = text.find_first_of("0123456789", at);
    const size_t kind = random() % 4;
    if (kind == 0) text[at] = static_cast<char>(random());
    if (kind == 1) text.erase(at, random() % 8);
    if (kind == 2) text.insert(at, kWords.at(random() % kWords.size()));
    if (kind == 3 && digit != std::string::npos) text.replace(digit, 1, kWords.at(random() % 6));
  }
  return text;
}

TEST(Readers, AcceptOrRefuseEveryMutation) {
  for (const char* name : {"header.json", "index.json", "config.json"}) {
    const std::string seed = read_file(std::filesystem::path(WD_SEEDS) / name, 4096);
    ASSERT_EQ(read_in_every_way(seed), std::string_view(name) == "index.json" ? 1 : 2) << name;
    std::mt19937 random(1);
    std::map<int, int> outcomes;
    for (int trial = 0; trial < 600; ++trial) ++outcomes[read_in_every_way(mutated(seed, random))];
    EXPECT_GT(outcomes[0], 0) << name;
    EXPECT_GT(outcomes[read_in_every_way(seed)], 0) << name;
  }
}

}  // namespace
}  // namespace wd::checkpoint
