#include "support/fixture.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace wd::test {
namespace {

constexpr int kPrintedFailures = 4;

}  // namespace

std::ostream& operator<<(std::ostream& out, const Case& given) { return out << given.name; }

std::vector<Case> each_variant(const std::vector<Variant>& list) {
  std::vector<Case> cases;
  cases.reserve(list.size());
  for (const Variant& variant : list) cases.push_back({variant, WD_FORMAT_BF16, variant.name});
  return cases;
}

std::vector<Case> each_format(const std::vector<Variant>& list) {
  std::vector<Case> cases;
  for (const Variant& variant : list) {
    for (int32_t format = 0; wd_format_name(format) != nullptr; ++format) {
      std::string name = text(wd_format_name(format), "_", variant.name);
      std::ranges::replace(name, '-', '_');
      cases.push_back({variant, static_cast<wd_format>(format), name});
    }
  }
  return cases;
}

std::vector<int> up_to(int last) {
  std::vector<int> counts(last);
  std::iota(counts.begin(), counts.end(), 1);
  return counts;
}

void Conformance::expect_pass(const std::string& verdict, const std::string& what) {
  if (verdict.empty() || ++failures_ > kPrintedFailures) return;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  ADD_FAILURE_AT(test.file(), test.line()) << variant().name << ": " << what << ": " << verdict;
}

void Conformance::expect_oracle(const Layer& layer, const Tokens& tokens) {
  const std::string what = describe(layer, tokens);
  if (layer.router) expect_pass(compare_routing(layer, tokens, false), what);
  if (layer.experts) expect_pass(compare_close(outputs_of(tokens), oracle_outputs(layer, tokens)), what);
}

void Conformance::check(const Runner& runner, const Tokens& tokens) {
  runner.run(tokens);
  expect_oracle(runner.layer, tokens);
}

Tokens Conformance::check(const Layer& layer, const TokensSpec& spec, Fence fence) {
  Tokens tokens = random_tokens(layer, spec);
  check(Runner(variant(), layer, fence), tokens);
  return tokens;
}

void Conformance::check_invariance(const Layer& layer, const TokensSpec& spec, const std::vector<int>& counts) {
  const Runner runner(invariant(variant()), layer);
  const Tokens all = random_tokens(layer, spec);
  runner.run(all);
  for (const int count : counts) {
    std::vector<int> indices(count);
    for (int token = 0; token < count; ++token) indices[token] = (7 * count + 17 * token) % spec.count;
    const Tokens some = pick(all, indices);
    runner.run(some);
    expect_pass(compare_bits(some, all, indices), describe(layer, some));
    if (count == counts.back()) expect_oracle(layer, some);
  }
  const std::vector<int> same(spec.count, 0);
  const Tokens repeated = pick(all, same);
  runner.run(repeated);
  expect_pass(compare_bits(repeated, all, same), "one token at every position, " + describe(layer, repeated));
}

void Conformance::TearDown() {
  if (failures_ > kPrintedFailures) ADD_FAILURE() << "and " << failures_ - kPrintedFailures << " more cases";
  EXPECT_FALSE(IsSkipped()) << "a variant that is listed runs every test";
}

void expect_same_in_new_process(std::string (*here)(), std::string (*there)()) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [&] {
    setenv("PATH", "/nonexistent", 1);
    setenv("HOME", "/nonexistent", 1);
    std::fputs(there().c_str(), stderr);
    std::_Exit(EXIT_SUCCESS);
  };
  EXPECT_EXIT(report(), testing::ExitedWithCode(EXIT_SUCCESS), testing::internal::InDeathTestChild() ? "" : here());
}

}  // namespace wd::test
