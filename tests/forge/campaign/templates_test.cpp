// The shipped templates against the real judge: every kind of formula and type, at sizes that leave a remainder in
// every loop, and at a seeded point of each template's knobs.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "forge/campaign/search/builtin.h"
#include "forge/campaign/search/tunable.h"
#include "forge/campaign/support.h"
#include "forge/judge/tracer.h"
#include "forge/runner/warpforge.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Case {
  std::string fits;
  std::string dtype;
  std::string inputs;  // "x:M,N w:N eps:", where no axes means a scalar; "w:N:float32" has its own type
  std::string body;
  std::string outputs = "M,N";  // likewise, without names: "M,N M:float32"; "-" has no axes
};

const std::vector<Case>& cases() {
  static const std::vector<Case> all = {
      {"elementwise", "float32", "x:M,N w:N a:", "return F.gelu(x * a - w) + torch.tanh(x).abs() / math.sqrt(2)"},
      {"elementwise", "float16", "x:M,N g:M,N", "g = g.float()\n    return (F.silu(g) * x).half(), (-g.relu()).half()",
       "M,N M,N"},
      {"elementwise", "float32", "x:M,N s:M c:1 mask:M,N:bool ids:N:int64 a:",
       "h = x * s[:, None]\n    h += c * (1 - a / math.sqrt(a))\n"
       "    return (h.masked_fill(~mask & (ids > 0), 2).half(), F.softplus(h, 2) + F.selu(x) + F.mish(x),\n"
       "      F.hardswish(4 * x) + F.leaky_relu(x) + F.logsigmoid(h), torch.lerp(x.floor(), x.abs() ** 1.3, s[:, "
       "None]))",
       "M,N:float16 M,N M,N M,N"},
      {"row_norm", "float32", "x:M,N y:M,N", "return F.mse_loss(x, y) * x.max()", "-"},
      {"row_norm", "bfloat16", "x:M,2,N w:N", "return torch.func.functional_call(NORM, {'weight': w}, (x,))", "M,2,N"},
      {"row_norm", "bfloat16", "x:M,N w:N a:", "return F.rms_norm(x, x.shape[-1:], w, a * 1e-3)"},
      {"row_norm", "float32", "x:M,N w:N b:N", "return F.layer_norm(x, (x.shape[-1],), w, b).softmax(dim=-1)"},
      {"row_norm", "bfloat16", "x:M,N w:N:float32",
       "h = x.float()\n    h = torch.where(h >= 0, h.sin(), h.clamp(-1, 2).cos()).clamp(max=0.9)\n"
       "    return (F.log_softmax(h, dim=-1) * w).to(x.dtype)"},
      {"row_norm", "float32", "x:M,N g:M,N:bfloat16 s:M,1",
       "return (F.normalize(x) * x.std(-1, keepdim=True) * 8, x.logsumexp(1) + (x * s).min(-1).values,\n"
       "      (x.sum(-1) / x.shape[-1] * 8 + F.smooth_l1_loss(x, g.float(), reduction='none').mean(-1)).bfloat16())",
       "M,N M M:bfloat16"},
      {"gemm", "float32", "x:M,K w:N,K b:N", "return torch.sigmoid(F.linear(x, w, b) / 8)"},
      {"gemm", "float32", "x:M,K w:K,N", "return x @ w"},
      {"gemm", "bfloat16", "x:M,K w:K,N r:M,N", "return (x.float() @ w.float() + r.float()).to(torch.bfloat16)"},
      {"gemm", "float16", "x:M,K w:N,K", "return torch.einsum('mk,nk->mn', x, w)"},
  };
  return all;
}

// Llama's RMSNorm, as a module that a reference wraps.
constexpr const char* kImports = R"(import math
import torch
import torch.nn.functional as F

class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        h = x.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)
        return self.weight * h.to(x.dtype)

NORM = Norm()
)";

ProblemText text_of(const Case& example) {
  std::vector<std::string> names;
  std::vector<std::string> specs;
  std::vector<std::string> sources;
  const auto spec = [&](const std::string& name, const std::string& axes, const std::string& own_type) {
    const std::string dtype = own_type.empty() ? example.dtype : own_type;
    const std::string shape = axes == "-" ? "[]" : "[\"" + replace_all(axes, ",", "\", \"") + "\"]";
    return fmt::format(R"("{}": {{"shape": {}, "dtype": "{}"}})", name, axes.empty() ? "null" : shape,
                       axes.empty() ? "float32" : dtype);
  };
  for (const std::string& input : split(example.inputs, ' ')) {
    const std::vector<std::string> parts = split(input + ":", ':');
    names.push_back(parts[0]);
    specs.push_back(spec(parts[0], parts[1], parts[2]));
    sources.push_back(fmt::format(R"("{}": {{"type": {}}})", parts[0],
                                  parts[1].empty() ? R"("scalar", "value": 1.5)" : R"("random")"));
  }
  std::vector<std::string> outputs;
  for (const std::string& output : split(example.outputs, ' ')) {
    const std::vector<std::string> parts = split(output + ":", ':');
    outputs.push_back(spec(fmt::format("out{}", outputs.size()), parts[0], parts[1]));
  }
  ProblemText text;
  text.tensors = fmt::format(R"("inputs": {{{}}}, "outputs": {{{}}})", join(specs, ", "), join(outputs, ", "));
  text.reference = fmt::format("{}\ndef run({}):\n    {}\n", kImports, join(names, ", "), example.body);
  const bool all_float32 = example.dtype == "float32" && !contains(example.outputs, ":");
  const std::string rest =
      fmt::format(R"("inputs": {{{}}}, "tolerance": {{"required_matched_ratio": 1{}}})", join(sources, ", "),
                  all_float32 ? R"(, "max_atol": 1e-4, "max_rtol": 1e-4)" : "");
  text.workloads = {R"("axes": {"M": 7, "N": 2309, "K": 75}, )" + rest,
                    R"("axes": {"M": 70, "N": 136, "K": 264}, )" + rest};
  return text;
}

// One process traces for every test, since it is slow to start.
Solution template_for(const Problem& problem, Device device) {
  static Tracer tracer;
  return builtin_template(problem.definition, tracer.trace(problem), device);
}

Solution template_for(const Case& example, Device device) {
  const TempDir folder;
  return template_for(load_problem(write_problem(folder.path(), text_of(example))), device);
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
  std::vector<Problem> problems;
  std::vector<Solution> solutions;
  for (const Case& example : cases()) {
    problems.push_back(load_problem(write_problem(folder.path() / sha256(example.body), text_of(example))));
    solutions.push_back(at_a_random_point(Tunable(template_for(problems.back(), device)), random));
  }
  const std::vector<Build> builds = compile_all(solutions, device_facts(device).target);
  for (std::size_t i = 0; i < cases().size(); ++i) {
    const Case& example = cases()[i];
    const Solution& solution = solutions[i];
    EXPECT_THAT(solution.entry_file, ::testing::StartsWith(example.fits));
    const Verdict verdict = judge.judge(problems[i], solution, builds[i]);
    const Tunable judged(solution);
    EXPECT_TRUE(verdict.passed()) << example.body << "\n"
                                  << judged.describe(judged.origin()) << "\n"
                                  << verdict.reason();
  }
}

TEST(Templates, PassOnTheCpu) { judge_every_case(Device::kCpu); }

// The judge draws no NaN and nothing tiny, so the kernel is called directly.
TEST(Templates, KeepNanAndAreAccurateAtEveryScale) {
  const std::vector<std::pair<std::string, double (*)(double)>> functions = {
      {"x.tanh()", [](double x) { return std::tanh(x); }},
      {"x.erf()", [](double x) { return std::erf(x); }},
      {"x.exp()", [](double x) { return std::exp(x); }},
      {"x.expm1()", [](double x) { return std::expm1(x); }},
      {"x.log()", [](double x) { return std::log(x); }},
      {"x.log1p()", [](double x) { return std::log1p(x); }},
      {"F.elu(x)", [](double x) { return x > 0 ? x : std::expm1(x); }},
      {"F.softplus(x)", [](double x) { return x > 20 ? x : std::log1p(std::exp(x)); }},
      {"1 / x.abs()", [](double x) { return 1 / std::abs(x); }},
      {"x.relu()", [](double x) { return x < 0 ? 0 : x; }},
      {"x.clamp(-1, 2)", [](double x) { return std::clamp(x, -1.0, 2.0); }},
      {"F.threshold(x, 1, 5)", [](double x) { return x <= 1 ? 5 : x; }},
  };
  Case all = {"", "float32", "x:N", "return ", std::string()};
  for (const auto& [python, exact] : functions) {
    all.body += python + ", ";
    all.outputs += all.outputs.empty() ? "N" : " N";
  }
  const Build build = compile(template_for(all, Device::kCpu), {});
  void* library = dlopen(build.library.c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr) << build.log;
  std::vector<float> x = {NAN, INFINITY, -INFINITY, 0, 1, -1, 1e-40F, 88.5F, 1e9F, 3e38F};
  std::mt19937 random(1);
  std::uniform_real_distribution<float> exponent(-30, 6);
  while (x.size() < 2000) x.push_back(std::exp2(exponent(random)) * (x.size() % 2 == 0 ? 1.0F : -1.0F));
  const auto size = static_cast<std::int64_t>(x.size());
  std::vector y(functions.size(), x);
  std::vector<wf_tensor> tensors = {{sizeof(wf_tensor), x.data(), 0, size, WF_FLOAT32, 1, {size}}};
  for (std::vector<float>& output : y) tensors.emplace_back(wf_tensor(tensors[0])).data = output.data();
  const wf_call call = {sizeof call, tensors.data(), &tensors[1], 1, static_cast<int>(y.size()), nullptr};
  reinterpret_cast<void (*)(const wf_call*)>(dlsym(library, "run"))(&call);
  for (std::size_t f = 0; f < functions.size(); ++f) {
    for (std::size_t i = 0; i < x.size(); ++i) {
      const auto wanted = static_cast<float>(functions[f].second(x[i]));
      const bool close = y[f][i] == wanted || std::abs(y[f][i] / wanted - 1) < 2e-6;
      ASSERT_TRUE(std::isnan(wanted) ? std::isnan(y[f][i]) : close)
          << functions[f].first << " of " << x[i] << " is " << y[f][i] << ", not " << wanted;
    }
  }
}

std::string misfit_of(const std::string& body, const std::string& inputs = "x:M,N") {
  return error_of([&] { template_for(Case{"", "float32", inputs, body}, Device::kCpu); });
}

TEST(Templates, SayWhyNoneFits) {
  EXPECT_EQ(misfit_of("return torch.cumsum(x, -1)"), "it calls cumsum");
  EXPECT_EQ(misfit_of("return x - x.mean(dim=0, keepdim=True)"), "it reduces along an axis other than the last");
  EXPECT_EQ(misfit_of("return x - x.mean() + x.amax(-1, True)"), "its steps do not agree on what a row is");
  EXPECT_EQ(misfit_of("return x * x[:, :1]"), "it slices a tensor");
  EXPECT_EQ(misfit_of("return x.to(torch.int32)"), "it casts to torch.int32");
  EXPECT_EQ(misfit_of("return x.half().view(torch.bfloat16)"), "it reads the bits of a tensor");
  EXPECT_EQ(misfit_of("return x.double().exp()"), "it computes in float64");
  EXPECT_EQ(misfit_of("return x.mul_(2)"), "it changes an input");
  EXPECT_EQ(misfit_of("y = x * 2\n    y[0] = 1\n    return y"), "it changes a tensor through a view");
  EXPECT_EQ(misfit_of("return x if x.sum() else -x"), "its steps depend on its tensors' values");
  EXPECT_EQ(misfit_of("return x if a > 0 else -x", "x:M,N a:"), "it branches on a scalar input");
  EXPECT_EQ(misfit_of("return x * math.exp(a)", "x:M,N a:"), "its steps change with its sizes or its scalar inputs");
  EXPECT_EQ(misfit_of("return x / len(x)"), "its steps change with its sizes or its scalar inputs");
  EXPECT_EQ(misfit_of("return x * torch.ones(x.shape[1]).bernoulli_()"), "it calls bernoulli");
  EXPECT_THAT(misfit_of("return x +"), HasSubstr("it cannot be loaded: SyntaxError"));
}

TEST(Templates, AReferenceIsTracedInTheSandbox) {
  const TempDir mine;
  write_file(mine.path() / "notes.txt", "2");
  EXPECT_THAT(misfit_of(fmt::format("return x * int(open('{}/notes.txt').read())", mine.path().string())),
              ::testing::ContainsRegex("tracing it raised (FileNotFound|Permission)Error"));
}

TEST(Templates, NoTextOfATraceReachesAKernel) {
  const TempDir folder;
  const Definition definition = load_problem(write_problem(folder.path())).definition;
  const auto source_with = [&](const std::string& step) {
    const std::string trace =
        R"({"outputs": [{"step": 0, "extent": 3}], "sizes": {"tensor": 1, "axis": 1}, "steps": [)";
    return builtin_template(definition, Field::parse(trace + step + "]}", "trace"), Device::kCpu).sources.at(0).content;
  };
  EXPECT_THAT(source_with(R"({"op": "constant", "value": "1; mine"})"), HasSubstr("y[0] = splat(1.0f);"));
  EXPECT_THAT(error_of([&] { source_with(R"({"op": "mine", "args": []})"); }), HasSubstr("no such step"));
  EXPECT_THAT(error_of([&] { source_with(R"({"op": "neg", "args": [0]})"); }), HasSubstr("out of range"));
}

TEST(Templates, PassOnTheGpu) {
  if (resolve_device("auto") != Device::kCuda) GTEST_SKIP() << "there is no GPU";
  judge_every_case(Device::kCuda);
}

TEST(Templates, CompileForCuda) {
  if (!find_program("nvcc")) GTEST_SKIP() << "there is no nvcc";
  std::map<std::string, Solution> richest;
  for (const Case& example : cases()) {
    const Solution solution = template_for(example, Device::kCuda);
    richest[solution.entry_file] = solution;  // the last case of a template uses the most of it
  }
  for (const auto& [name, solution] : richest) {
    const Build build = compile(solution, {Device::kCuda, "sm_90a"});
    EXPECT_TRUE(build.ok) << build.log;
  }
  EXPECT_EQ(richest.size(), 4);
}

}  // namespace
}  // namespace wd::forge
