// The shipped templates against the real judge: every kind of formula and type, at sizes that leave a remainder in
// every loop, and at a seeded point of each template's knobs.
#include <random>
#include <set>

#include "forge/campaign/search/builtin.h"
#include "forge/campaign/search/tunable.h"
#include "forge/campaign/support.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Case {
  std::string fits;
  std::string dtype;
  std::string inputs;  // "x:M,N w:N eps:", where no axes means a scalar
  std::string body;
  int outputs = 1;
};

const std::vector<Case>& cases() {
  static const std::vector<Case> all = {
      {"elementwise", "float32", "x:M,N w:N a:", "return F.gelu(x * a - w) + torch.tanh(x).abs() / math.sqrt(2)"},
      {"elementwise", "float16", "x:M,N g:M,N", "g = g.float()\n    return (F.silu(g) * x).half(), (-g.relu()).half()",
       2},
      {"row_norm", "bfloat16", "x:M,N w:N a:",
       "h = x.float()\n    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + a * 1e-3) * w).to(x.dtype)"},
      {"row_norm", "float32", "x:M,N w:N b:N", "return F.layer_norm(x, (x.shape[-1],), w, b).softmax(dim=-1)"},
      {"gemm", "float32", "x:M,K w:N,K b:N", "return torch.sigmoid(F.linear(x, w, b) / 8)"},
      {"gemm", "float32", "x:M,K w:K,N", "return x @ w"},
      {"gemm", "bfloat16", "x:M,K w:K,N r:M,N", "return (x.float() @ w.float() + r.float()).to(torch.bfloat16)"},
      {"gemm", "float16", "x:M,K w:N,K", "return torch.matmul(x, w.T)"},
  };
  return all;
}

ProblemText text_of(const Case& example) {
  std::vector<std::string> names;
  std::vector<std::string> specs;
  std::vector<std::string> sources;
  const auto spec = [&](const std::string& name, const std::string& axes) {
    return fmt::format(R"("{}": {{"shape": {}, "dtype": "{}"}})", name,
                       axes.empty() ? "null" : "[\"" + replace_all(axes, ",", "\", \"") + "\"]",
                       axes.empty() ? "float32" : example.dtype);
  };
  for (const std::string& input : split(example.inputs, ' ')) {
    const std::vector<std::string> parts = split(input, ':');
    names.push_back(parts[0]);
    specs.push_back(spec(parts[0], parts[1]));
    sources.push_back(fmt::format(R"("{}": {{"type": {}}})", parts[0],
                                  parts[1].empty() ? R"("scalar", "value": 1.5)" : R"("random")"));
  }
  ProblemText text;
  text.tensors = fmt::format(R"("inputs": {{{}}}, "outputs": {{{}}})", join(specs, ", "),
                             spec("y", "M,N") + (example.outputs == 2 ? ", " + spec("z", "M,N") : ""));
  text.reference = fmt::format("import math\nimport torch\nimport torch.nn.functional as F\n\ndef run({}):\n    {}\n",
                               join(names, ", "), example.body);
  const std::string rest =
      fmt::format(R"("inputs": {{{}}}, "tolerance": {{"required_matched_ratio": 1{}}})", join(sources, ", "),
                  example.dtype == "float32" ? R"(, "max_atol": 1e-4, "max_rtol": 1e-4)" : "");
  text.workloads = {R"("axes": {"M": 7, "N": 2309, "K": 75}, )" + rest,
                    R"("axes": {"M": 70, "N": 136, "K": 264}, )" + rest};
  return text;
}

Solution at_a_random_point(const Tunable& kernel, std::mt19937& random) {
  Point point = kernel.origin();
  do {
    for (std::size_t i = 0; i < point.size(); ++i)
      point[i] = static_cast<int>(random() % kernel.knobs()[i].values.size());
  } while (!kernel.allows(point));
  return kernel.at(point);
}

void judge_every_case(Device device) {
  const TempDir folder;
  JudgeOptions options;
  options.device = device;
  options.min_calls = options.max_calls = 3;
  Judge judge(options);
  std::mt19937 random(GTEST_FLAG_GET(random_seed));  // --gtest_random_seed tries other points
  for (const Case& example : cases()) {
    const Problem problem = load_problem(write_problem(folder.path() / sha256(example.body), text_of(example)));
    const Solution solution = at_a_random_point(Tunable(builtin_template(problem.definition, device)), random);
    EXPECT_THAT(solution.entry_file, ::testing::StartsWith(example.fits));
    const Verdict verdict = judge.judge(problem, solution);
    const Tunable judged(solution);
    EXPECT_TRUE(verdict.passed()) << example.body << "\n"
                                  << judged.describe(judged.origin()) << "\n"
                                  << verdict.reason();
  }
}

TEST(Templates, PassOnTheCpu) { judge_every_case(Device::kCpu); }

TEST(Templates, PassOnTheGpu) {
  if (resolve_device("auto") != Device::kCuda) GTEST_SKIP() << "there is no GPU";
  judge_every_case(Device::kCuda);
}

TEST(Templates, CompileForCuda) {
  if (!find_program("nvcc")) GTEST_SKIP() << "there is no nvcc";
  const TempDir folder;
  std::set<std::string> compiled;
  for (const Case& example : cases()) {
    const Solution solution =
        builtin_template(load_problem(write_problem(folder.path(), text_of(example))).definition, Device::kCuda);
    if (!compiled.insert(solution.entry_file).second) continue;
    const Build build = compile(solution, {Device::kCuda, "sm_90a"});
    EXPECT_TRUE(build.ok) << build.log;
  }
  EXPECT_EQ(compiled.size(), 4);
}

}  // namespace
}  // namespace wd::forge
