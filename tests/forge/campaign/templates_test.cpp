// The shipped templates against the real judge: every kind of formula and type, at sizes that leave a remainder in
// every loop, and at a seeded point of each template's knobs.
#include <dlfcn.h>

#include <cmath>
#include <random>
#include <set>

#include "forge/campaign/search/builtin.h"
#include "forge/campaign/search/tunable.h"
#include "forge/campaign/support.h"
#include "forge/runner/warpforge.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Case {
  std::string fits;
  std::string dtype;
  std::string inputs;  // "x:M,N w:N eps:", where no axes means a scalar; "w:N:float32" has its own type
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
      {"row_norm", "bfloat16", "x:M,N w:N:float32",
       "h = x.float()\n    h = torch.where(h >= 0, h.sin(), h.clamp(-1, 2).cos()).clamp(max=0.9)\n"
       "    return (F.log_softmax(h, dim=-1) * w).to(x.dtype)"},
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
  const auto spec = [&](const std::string& name, const std::string& axes, const std::string& own_type = "") {
    const std::string dtype = own_type.empty() ? example.dtype : own_type;
    return fmt::format(R"("{}": {{"shape": {}, "dtype": "{}"}})", name,
                       axes.empty() ? "null" : "[\"" + replace_all(axes, ",", "\", \"") + "\"]",
                       axes.empty() ? "float32" : dtype);
  };
  for (const std::string& input : split(example.inputs, ' ')) {
    const std::vector<std::string> parts = split(input, ':');
    names.push_back(parts[0]);
    specs.push_back(spec(parts[0], parts[1], parts.size() > 2 ? parts[2] : ""));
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

// The judge draws no NaN and nothing tiny, so the kernel is called directly.
TEST(Templates, KeepNanAndTinyValues) {
  const TempDir folder;
  const Case capped = {"", "float32", "x:M,N", "return torch.tanh(x / 30) * 30, torch.erf(x).relu() * x.exp()", 2};
  const Build build = compile(
      builtin_template(load_problem(write_problem(folder.path(), text_of(capped))).definition, Device::kCpu), {});
  void* library = dlopen(build.library.c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr) << build.log;
  std::array<float, 6> x = {NAN, 1e-6F, 0.29F, 8.9F, 88.5F, 1e9F};
  std::array<std::array<float, 6>, 2> y = {};
  const auto tensor = [](float* data) { return wf_tensor{sizeof(wf_tensor), data, 0, 6, WF_FLOAT32, 2, {1, 6}}; };
  const std::array tensors = {tensor(x.data()), tensor(y[0].data()), tensor(y[1].data())};
  const wf_call call = {sizeof call, tensors.data(), &tensors[1], 1, 2, nullptr};
  reinterpret_cast<void (*)(const wf_call*)>(dlsym(library, "run"))(&call);
  EXPECT_TRUE(std::isnan(y[0][0]) && std::isnan(y[1][0]));
  EXPECT_EQ(y[1][5], INFINITY);
  for (std::size_t i = 1; i < 5; ++i) {
    EXPECT_NEAR(y[0][i] / (std::tanh(x[i] / 30.0) * 30), 1, 2e-6) << x[i];
    EXPECT_NEAR(y[1][i] / (std::erf(x[i]) * std::exp(static_cast<double>(x[i]))), 1, 2e-6) << x[i];
  }
}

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
