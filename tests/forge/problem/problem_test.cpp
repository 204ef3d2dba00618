#include "forge/problem/problem.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "forge/problem/expression.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kDefinition = R"({
  "name": "example", "tags": ["ignored"], "custom_inputs_entrypoint": null,
  "axes": {
    "rows": {"type": "var"},
    "half": {"type": "expr", "expression": "width // 2"},
    "width": {"type": "const", "value": 10}
  },
  "inputs": {
    "z": {"shape": ["rows", "half", "1"], "dtype": "bfloat16"},
    "a": {"shape": null, "dtype": "float32"}
  },
  "outputs": {"y": {"shape": [], "dtype": "int64"}},
  "reference": "def run(z, a): ..."
})";
constexpr const char* kWorkload =
    R"({"uuid": "u", "axes": {"rows": 3}, "inputs": {"z": {"type": "random"}, "a": {"type": "scalar", "value": 2}}})";

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

class ProblemFiles : public ::testing::Test {
 protected:
  Problem load(const std::string& definition, const std::string& workloads) {
    write_file(folder() / "definition.json", definition);
    write_file(folder() / "workload.jsonl", workloads);
    return load_problem(folder());
  }
  std::string error_of(const std::string& definition, const std::string& workloads) {
    try {
      load(definition, workloads);
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  }
  [[nodiscard]] fs::path folder() const { return root.path() / "set/example"; }

  TempDir root;
};

TEST_F(ProblemFiles, KeepsArgumentOrderAndResolvesShapes) {
  const Problem problem = load(kDefinition, kWorkload);
  const Definition& definition = problem.definition;
  EXPECT_EQ(definition.inputs.at(0).name, "z");
  EXPECT_THAT(shape_of(definition.inputs[0], problem.workloads.at(0)), ElementsAre(3, 5, 1));
  EXPECT_TRUE(definition.inputs.at(1).scalar);
  EXPECT_FALSE(definition.outputs.at(0).scalar);
  EXPECT_EQ(describe(definition, problem.workloads[0]), "rows=3");
  EXPECT_THAT(find_problems(root.path()), ElementsAre(folder()));
}

TEST_F(ProblemFiles, AByteOrderMarkLineEndsAndBlankLinesChangeNothing) {
  const std::string second = replaced(kWorkload, "\"u\"", "\"v\"");
  const std::string clean = load(kDefinition, fmt::format("{}\n{}", kWorkload, second)).digest;
  const std::string windows = "\xef\xbb\xbf" + join(split(kDefinition, '\n'), "\r\n");
  const Problem saved =
      load(windows, fmt::format("\xef\xbb\xbf\r\n{}\r\n \t\r\n\xef\xbb\xbf{}\r\n\r\n", kWorkload, second));
  EXPECT_EQ(saved.digest, clean);
  EXPECT_EQ(saved.workloads.at(1).line, 4);
}

TEST_F(ProblemFiles, UnwrapsFlashInfersWorkloads) {
  const Workload plain = load(kDefinition, kWorkload).workloads.at(0);
  const std::string line = fmt::format(R"({{"definition": "example", "solution": null, "workload": {}}})", kWorkload);
  const Workload wrapped = load(kDefinition, line).workloads.at(0);
  EXPECT_EQ(wrapped.json, plain.json);
  EXPECT_TRUE(wrapped.tolerance.allow_negative_inf);
  EXPECT_FALSE(plain.tolerance.allow_negative_inf);
}

TEST_F(ProblemFiles, ReadsTolerancesAsNvidiasEvaluatorDoes) {
  const std::string tolerance =
      R"("tolerance": {"max_atol": 0.5, "required_match_ratio": 0.1, "max_error_cap": null},)";
  const Tolerance read =
      load(kDefinition, replaced(kWorkload, "\"axes\"", tolerance + "\"axes\"")).workloads[0].tolerance;
  EXPECT_EQ(read.max_atol, 0.5);
  EXPECT_EQ(read.required_matched_ratio, 0.99);
  EXPECT_FALSE(read.max_error_cap);
}

struct Damage {
  std::string from;
  std::string to;
  std::string error;
};

TEST_F(ProblemFiles, AMalformedDefinitionIsNamedWithItsLineAndField) {
  for (const Damage& damage : std::vector<Damage>{
           {"bfloat16", "half", "definition.json:9: inputs.z.dtype: unknown dtype \"half\""},
           {R"("half", "1")", "\n\"hal\"", "definition.json:10: inputs.z.shape[1]: \"hal\" is not an axis"},
           {R"(, "value": 10)", "", "definition.json:6: axes.width.value: missing"},
           {"10}", "-1}", "definition.json:6: axes.width.value: expected a whole number"},
           {"width // 2", "width / 4", "definition.json:5: axes.half.expression: comes to 2.5"},
           {"width // 2", "depth", "definition.json:5: axes.half.expression: \"depth\" is not an axis"},
           {"\"y\"", "\"z\"", "definition.json:12: outputs.z: an input has the same name"},
           {"\"var\"},", "\"var\"}", "definition.json:5: not JSON"},
           {"def run", "def go", "definition.json:13: reference: defines no function"},
           {"[\"ignored\"]", std::string(100000, '['), "definition.json:2: nested more than 64 deep"},
       }) {
    EXPECT_THAT(error_of(replaced(kDefinition, damage.from, damage.to), kWorkload), HasSubstr(damage.error));
  }
}

TEST_F(ProblemFiles, AMalformedWorkloadIsNamedWithItsLineAndField) {
  for (const Damage& damage : std::vector<Damage>{
           {"\"rows\": 3", "", "axes.rows: missing"},
           {"3", "\"3\"", "axes.rows: expected a whole number"},
           {"3", "1e15", "axes: \"z\" would have more than 2^40 elements"},
           {"\"z\"", "\"q\"", "inputs.q: the definition has no such input"},
           {"random", "custom", "inputs.z: the definition has no custom_inputs_entrypoint"},
           {"random", "safetensors", "inputs.z.path: missing"},
           {"3", "3, \"row\": 1", "axes.row: the definition has no such axis"},
           {"\"axes\"", R"("atol": 1, "axes")", "atol: no such setting"},
           {"\"axes\"", R"("tolerance": {"atol": 1}, "axes")",
            "tolerance.atol: no such setting; expected one of max_atol"},
           {"3", "4", "uuid: line 1 has the same"},
           {"2}}}", "2}}", "not JSON"},
       }) {
    const std::string lines = fmt::format("{}\n\n{}\n", kWorkload, replaced(kWorkload, damage.from, damage.to));
    EXPECT_THAT(error_of(kDefinition, lines), HasSubstr("workload.jsonl:3: " + damage.error));
  }
  EXPECT_THAT(error_of(kDefinition, "\n"), HasSubstr("there are no workloads"));
}

TEST_F(ProblemFiles, HugeFilesAreRefusedBeforeTheyAreParsed) {
  const auto repeated = [](const std::string& text, int count) {
    std::string all;
    for (int i = 0; i < count; ++i) all += text;
    return all;
  };
  EXPECT_THAT(error_of(kDefinition, std::string(1'100'000, '\n')),
              HasSubstr("workload.jsonl:1000001: more than 1000000 lines"));
  // Neither is JSON, which the parser would say.
  EXPECT_THAT(error_of("[" + repeated("1,", 1'100'000), kWorkload),
              HasSubstr("definition.json:1: more than 1000000 values"));
  EXPECT_THAT(error_of(kDefinition, repeated("{" + std::string(4000, ':') + "\n", 300)),
              HasSubstr("workload.jsonl:251: more than"));
}

TEST_F(ProblemFiles, AnyDamageLoadsOrIsNamed) {
  std::mt19937 random(1);
  const std::string_view characters = "{}[]\",:\\0-e nt";
  for (int trial = 0; trial < 300; ++trial) {
    std::array<std::string, 2> files = {kDefinition, kWorkload};
    std::string& file = files.at(random() % 2);
    const std::size_t at = random() % file.size();
    file.replace(at, random() % 4, 1, characters[random() % characters.size()]);
    if (trial % 10 == 0) file.resize(at);
    EXPECT_THAT(error_of(files[0], files[1]), ::testing::AnyOf("no error", HasSubstr(folder().string()))) << file;
  }
}

TEST_F(ProblemFiles, DataIsFoundAboveTheProblemAndTravelsWithACopy) {
  const std::string source = R"("safetensors", "path": "./data/blob/z.safetensors", "tensor_key": "z")";
  const Problem problem = load(kDefinition, replaced(kWorkload, "\"random\"", source));
  EXPECT_THAT([&] { require_data(problem); },
              ThrowsMessage<Error>(HasSubstr("workload.jsonl:1: the data file ./data/blob/z.safetensors")));
  write_file(root.path() / "blob/z.safetensors", "tensor");
  const TempDir elsewhere;
  copy_problem(problem, elsewhere.path());
  const Problem copy = load_problem(elsewhere.path());
  EXPECT_EQ(copy.digest, load_problem(folder()).digest);
  EXPECT_EQ(read_file(data_file(copy, copy.workloads[0], copy.workloads[0].inputs[0])), "tensor");
  write_file(root.path() / "blob/z.safetensors", "tensoR");
  EXPECT_NE(copy.digest, load_problem(folder()).digest);
}

TEST_F(ProblemFiles, RulesAreReadAndChecked) {
  const std::string without = load(kDefinition, kWorkload).digest;
  write_file(folder() / "fast.py", "def run(z, a, y): ...");
  write_file(folder() / "warpforge.json", R"({"version": 1, "baseline": "fast.py", "bytes": "2 * rows", "flops": 0})");
  const Problem problem = load_problem(folder());
  EXPECT_EQ(problem.rules.baseline.value().name, "fast");
  EXPECT_EQ(problem.rules.flops, "0");
  EXPECT_NE(problem.digest, without);
  for (const auto& [rules, error] : std::map<std::string, std::string>{
           {R"({"version": 2})", "version: only version 1"},
           {R"({"version": 1, "share": 0})", "share: must be over 0"},
           {R"({"version": 1, "weights": {"w": "w"}})", "weights.w: the definition has no"},
           {R"({"version": 1, "flop": 1})", "flop: no such setting"},
           {R"({"version": 1, "bytes": "2 *"})", "bytes: it ends too soon"},
           {R"({"version": 1, "baseline": "../x.py"})", "baseline: must be"}}) {
    write_file(folder() / "warpforge.json", rules);
    EXPECT_THAT(error_of(kDefinition, kWorkload), HasSubstr("warpforge.json:1: " + error));
  }
}

TEST_F(ProblemFiles, AShareLeavesTheDigestAsItWas) {
  write_file(folder() / "warpforge.json", R"({"version": 1, "baseline": "eager"})");
  const std::string without = load(kDefinition, kWorkload).digest;
  EXPECT_EQ(share_of(folder()), 1);
  write_file(folder() / "warpforge.json", R"({"version": 1, "share": 0.25, "baseline": "eager"})");
  EXPECT_EQ(share_of(folder()), 0.25);
  EXPECT_EQ(load_problem(folder()).digest, without);
}

TEST(Expression, FollowsPython) {
  const std::map<std::string, double> cases = {
      {"2 + 3 * n", 23}, {"(2 + 3) * n", 35}, {"-n // 2", -4},   {"-n % 3", 2},    {"n % -3", -2},    {"-2 ** 2", -4},
      {"2**3**2", 512},  {"2 ** -1", 0.5},    {"n / 2 * 4", 14}, {"n - 1 - 1", 5}, {"1.5e1 + +n", 22}};
  for (const auto& [text, value] : cases) EXPECT_EQ(evaluate(text, {{"n", 7}}), value) << text;
  for (const std::string text : {"", "1 +", "(1", "1 2", "n(1)", "1 // 0", "m", "9 ** 999", "n.real"}) {
    EXPECT_THROW(evaluate(text, {{"n", 7}}), Error) << text;
  }
  EXPECT_THROW(evaluate(std::string(100000, '('), {}), Error);
}

constexpr const char* kSolution = R"({"name": "s", "definition": "example", "author": "a",
  "spec": {"languages": ["cuda_cpp"], "target_hardware": ["local"], "entry_point": "main.cpp::go",
           "compile_options": {"cflags": ["-O2"]}},
  "sources": [{"path": "main.cpp", "content": "x"}, {"path": "lib/k.cu", "content": "y"}]})";

TEST(Solution, ReadsFlashInferBenchsLanguagesAndBindings) {
  const auto read = [](const std::string& members) {
    const Solution solution = parse_solution(replaced(kSolution, R"("languages": ["cuda_cpp"])", members), "s.json");
    const Solution stored = parse_solution(to_json(solution), "again");
    return std::pair(stored.language(), stored.binding);
  };
  using ::testing::Pair;
  EXPECT_THAT(read(R"("language": "python")"), Pair("pytorch", Binding::kPython));
  EXPECT_THAT(read(R"("language": "tilelang")"), Pair("tilelang", Binding::kPython));
  EXPECT_THAT(read(R"("language": "cuda")"), Pair("cuda_cpp", Binding::kTvmFfi));
  EXPECT_THAT(read(R"("language": "cpp", "binding": "torch")"), Pair("cpp", Binding::kTorch));
}

TEST(Solution, HasTheFormatsDefaultsAndSurvivesARoundTrip) {
  Solution solution = parse_solution(kSolution, "s.json");
  EXPECT_EQ(solution.binding, Binding::kTorch);
  EXPECT_TRUE(solution.destination_passing && solution.needs_gpu());
  EXPECT_EQ(solution.entry_function, "go");
  EXPECT_THAT(solution.cuda_cflags, ElementsAre("-O3", "--use_fast_math"));
  EXPECT_EQ(to_json(parse_solution(to_json(solution), "again")), to_json(solution));
  const std::string digest = digest_of(solution);
  solution.name = "renamed";
  EXPECT_EQ(digest_of(solution), digest);
  solution.sources[1].content += ' ';
  EXPECT_NE(digest_of(solution), digest);
}

TEST(Solution, FaultsAreNamed) {
  for (const Damage& damage : std::vector<Damage>{
           {"lib/k.cu", "../k.cu", "s.json:4: sources: the source path \"../k.cu\""},
           {"lib/k.cu", "a/../../k.cu", "without \"..\""},
           {"lib/k.cu", "/k.cu", "relative"},
           {"lib/k.cu", "k\\u0000.cu", "relative"},
           {"lib/k.cu", "./main.cpp", "occurs twice"},
           {"lib/k.cu", "main.cpp/k.cu", "both a file and a folder"},
           {"main.cpp::go", "main.cpp", "s.json:2: spec.entry_point"},
           {"main.cpp::go", "other.cpp::go", "not among the sources"},
           {"\"cuda_cpp\"", R"("cuda_cpp", "triton")", "cannot mix"},
           {"cuda_cpp", "rust", "unknown language \"rust\""},
       }) {
    EXPECT_THAT([&] { parse_solution(replaced(kSolution, damage.from, damage.to), "s.json"); },
                ThrowsMessage<Error>(HasSubstr(damage.error)));
  }
}

TEST_F(ProblemFiles, ABareSourceShowsItsLanguageAndStyle) {
  const Definition definition = load(kDefinition, kWorkload).definition;
  const auto bare = [&](const char* path, const char* text) { return solution_from_source({path, text}, definition); };
  EXPECT_EQ(bare("k.py", "import triton\ndef run(z, a, y):").language(), "triton");
  EXPECT_EQ(bare("k.py", "from cutlass import cute").language(), "cute_dsl");
  EXPECT_TRUE(bare("k.py", "def run(z, a, y):").destination_passing);
  EXPECT_FALSE(bare("k.py", "def run(\n z: T[1, 2],  # rows, half\n a,\n eps=(1, 2),\n):").destination_passing);
  EXPECT_EQ(bare("k.cu", "").binding, Binding::kC);
  EXPECT_EQ(bare("k.cu", "PYBIND11_MODULE").binding, Binding::kTorch);
  EXPECT_FALSE(bare("k.cpp", "").needs_gpu());
  EXPECT_THROW(bare("k.rs", ""), Error);

  write_file(folder() / "k.cu", "#include \"lib/a.h\"\n#include \"../outside.h\"\n#include \"warpforge.h\"");
  write_file(folder() / "lib/a.h", "#include \"b.cuh\"");
  write_file(folder() / "lib/b.cuh", "#include \"a.h\"");
  write_file(folder() / "../outside.h", "");
  const auto named = [](const char* path) { return ::testing::Field(&Source::path, path); };
  EXPECT_THAT(load_solution(folder() / "k.cu", definition).sources,
              ElementsAre(named("k.cu"), named("lib/a.h"), named("lib/b.cuh")));
}

}  // namespace
}  // namespace wd::forge
