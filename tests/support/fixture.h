// Test fixtures. A test's name ends in its variant, so --gtest_filter='*gpu_tile' picks one.
#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <ostream>
#include <string>
#include <vector>

#include "support/oracle.h"
#include "support/runner.h"
#include "support/text.h"

namespace wd::test {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Case {
  Variant variant;
  wd_format format;
  std::string name;
};

std::ostream& operator<<(std::ostream& out, const Case& given);

std::vector<Case> each_variant(const std::vector<Variant>& list = variants());
std::vector<Case> each_format(const std::vector<Variant>& list = variants());

std::vector<int> up_to(int last);  // from 1

class Conformance : public testing::TestWithParam<Case> {
 protected:
  static const Variant& variant() { return GetParam().variant; }
  static wd_format format() { return GetParam().format; }

  // Fails the test unless the verdict is empty. Only a test's first few failures are printed.
  void expect_pass(const std::string& verdict, const std::string& what);

  // Compares outputs that are already in `tokens` with the oracle, the router's too.
  void expect_oracle(const Layer& layer, const Tokens& tokens);

  // Runs the batch and compares it with the oracle.
  void check(const Runner& runner, const Tokens& tokens);
  Tokens check(const Layer& layer, const TokensSpec& spec, Fence fence = Fence::kBands);

  // Selections of a batch's tokens, run as batches of their own, give the same bits. The last also meets the oracle.
  void check_invariance(const Layer& layer, const TokensSpec& spec, const std::vector<int>& counts);

  void TearDown() override;

 private:
  int failures_ = 0;
};

// Starts this program again, with no compiler on its path and no home folder, and runs only `there` in it.
void expect_same_in_new_process(std::string (*here)(), std::string (*there)());

}  // namespace wd::test

// The fixture's tests run once for each of the cases.
#define WD_INSTANTIATE(Suite, cases)                                                              \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cases), testing::PrintToStringParamName()); \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite)

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define WD_SUITE(Suite, cases)                     \
  class Suite : public ::wd::test::Conformance {}; \
  WD_INSTANTIATE(Suite, cases)
// NOLINTEND(bugprone-macro-parentheses)
