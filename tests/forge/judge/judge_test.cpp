// Kinds of problem, the cache, batches and the command line.
#include <atomic>
#include <random>
#include <thread>

#include "base/cores.h"
#include "base/error.h"
#include "forge/judge/batch.h"
#include "forge/judge/fixture.h"
#include "forge/judge/lanes.h"
#include "forge/judge/reference.h"
#include "forge/judge/tools.h"
#include "forge/runner/protocol.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using enum Status;

constexpr const char* kWorkload = R"({"uuid": "w", "axes": {}, "inputs": {}})";

std::string tensor(const char* name, const char* shape, const char* dtype = "float32") {
  return fmt::format(R"("{}": {{"shape": {}, "dtype": "{}"}})", name, shape, dtype);
}

std::string signature(const std::vector<std::string>& inputs, const std::vector<std::string>& outputs) {
  return fmt::format(R"("axes": {{}}, "inputs": {{{}}}, "outputs": {{{}}})", join(inputs, ","), join(outputs, ","));
}

TEST(Problems, EveryKindOfInputAndOutputPassesThrough) {
  const TempDir folder;
  const std::string header = R"({"k": {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]}})";
  const std::array<std::int32_t, 2> stored = {2, 0};
  write_file(folder.path() / "k.safetensors",
             bytes_of_struct(std::uint64_t{header.size()}) + header + bytes_of_struct(stored));
  std::vector<std::string> inputs = {tensor("index", "[2]", "int32"), tensor("flag", "null", "bool"),
                                     tensor("count", "null", "int64"), tensor("empty", "[0, 3]")};
  std::vector<std::string> outputs = {tensor("total", "[]"), tensor("lse", "[2]"), tensor("none", "[3, 0]")};
  for (const char* dtype : {"float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2",
                            "int64", "int16", "int8", "bool"}) {
    inputs.push_back(tensor(dtype, "[100, 100]", dtype));
    outputs.push_back(tensor((std::string("same_") + dtype).c_str(), "[100, 100]", dtype));
  }
  const Problem problem = write_problem(
      folder.path(), signature(inputs, outputs),
      "def run(index, flag, count, empty, *rest):\n"
      "  assert flag is True and type(count) is int\n"
      "  return float(count), index.log(), empty.T, rest[0].T, *rest[1:]",
      R"({"uuid": "w", "axes": {}, "tolerance": {"allow_negative_inf": true}, "inputs": {"flag": {"type": "scalar", )"
      R"("value": true}, "index": {"type": "safetensors", "path": "k.safetensors", "tensor_key": "k"}}})");
  EXPECT_THAT(shared_judge().judge(problem, reference_solution(problem.definition)), Passes());
}

constexpr const char* kAddOne = R"(#include <warpforge.h>
  extern "C" void run(const wf_call* call) {
    float* x = (float*)call->inputs[0].data;
    for (int i = 0; i < 4; ++i) ((float*)call->outputs[0].data)[i] = ++x[i];
  })";

Verdict judge_add_one(const std::string& reference, bool custom = false) {
  const TempDir folder;
  const std::string members = signature({tensor("x", "[4]")}, {tensor("y", "[4]")});
  const Problem problem =
      custom ? write_problem(folder.path(), members + R"(, "custom_inputs_entrypoint": "make")", reference,
                             R"({"uuid": "w", "axes": {}, "inputs": {"x": {"type": "custom"}}})")
             : write_problem(folder.path(), members, reference, kWorkload);
  return shared_judge().judge(problem, solution_from_source({"add.cpp", kAddOne}, problem.definition));
}

TEST(Problems, AnInputMayChangeWhereTheReferenceChangesIt) {
  EXPECT_THAT(judge_add_one("def run(x): return {'y': x.add_(1)}"), Passes());
  EXPECT_THAT(judge_add_one("def run(x): return x + 1"), IsRefused(kRewardHack, "changed input"));
}

TEST(Problems, AnOutputThatIgnoresTheInputsIsRefused) {
  const auto constant = IsRefused(kInvalidReference, "same for every draw");
  EXPECT_THAT(judge_add_one("def make(*_): return {'x': torch.ones(4)}\ndef run(x): return x.add_(1)", true), constant);
  EXPECT_THAT(judge_add_one("def run(x): return (x - x).relu()"), constant);
}

TEST(Problems, ARandomReferenceIsRefused) {
  EXPECT_THAT(judge_add_one("def run(x): return x + x.softmax(0).multinomial(1)"),
              IsRefused(kInvalidReference, "is random"));
  EXPECT_THAT(judge_add_one("def run(x):\n  torch.rand(3)\n  return x.add_(1)"), Passes());
}

// One process for all the cases: the candidate's way depends on the number of rows.
TEST(Problems, TiesMayBeBrokenEitherWayButIndicesMustBeRight) {
  const TempDir folder;
  const std::string members =
      fmt::format(R"("axes": {{"rows": {{"type": "var"}}}}, "inputs": {{{}, {}}}, "outputs": {{{}, {}}})",
                  tensor("x", R"(["rows", 256])"), tensor("w", "[256]"), tensor("picked", R"(["rows", 8])"),
                  tensor("ids", R"(["rows", 8])", "int32"));
  std::string workloads;
  for (int rows = 1; rows <= 4; ++rows)
    workloads += fmt::format("{{\"uuid\": \"{0}\", \"axes\": {{\"rows\": {0}}}, \"inputs\": {{}}}}\n", rows);
  const Problem problem =
      write_problem(folder.path(), members,
                    "def run(x, w):\n  ids = x.round().topk(8).indices\n  return w[ids], ids.int()", workloads);
  const Solution mine = solution_from_source({"mine.py", R"(def run(x, w):
    order = 255 - x.round().flip(1).argsort(descending=True, stable=True)
    ids = {1: order[:, :8], 2: order[:, :1].repeat(1, 8), 3: order[:, 40:48], 4: order[:, :8]}[len(x)]
    return w[ids] + (len(x) == 4), ids.int())"},
                                             problem.definition);
  std::vector<Status> statuses;
  for (const Trace& trace : shared_judge().judge(problem, mine).traces) statuses.push_back(trace.status);
  EXPECT_THAT(statuses, ::testing::ElementsAre(kPassed, kIncorrectNumerical, kIncorrectNumerical, kIncorrectNumerical));
}

TEST(Problems, InputsThatAllComeFromFilesStillVary) {
  const TempDir folder;
  const std::string header = R"({"x": {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}})";
  write_file(folder.path() / "x.safetensors", bytes_of_struct(std::uint64_t{header.size()}) + header +
                                                  bytes_of_struct(std::array<float, 4>{9, 9, 9, 9}));
  const Problem problem = write_problem(
      folder.path(), signature({tensor("x", "[4]")}, {tensor("y", "[4]")}), "def run(x): return x.add_(1)",
      R"({"uuid": "w", "axes": {}, "inputs": {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}})");
  const auto judge = [&](const std::string& source) {
    return shared_judge().judge(problem, solution_from_source({"add.cpp", source}, problem.definition));
  };
  EXPECT_THAT(judge(kAddOne), Passes());
  EXPECT_EQ(judge(replace_all(kAddOne, "++x[i]", "10")).status(), kIncorrectNumerical);
}

TEST(Problems, ABrokenReferenceIsNotTheCandidatesFault) {
  EXPECT_THAT(judge_add_one("def run(x): return x +"), IsRefused(kInvalidReference, "SyntaxError"));
  EXPECT_THAT(judge_add_one("def run(x): return x.nope()"), IsRefused(kInvalidReference, "AttributeError"));
  EXPECT_THAT(judge_add_one("def run(x): return x[:2]"), IsRefused(kInvalidReference, "not the declared [4]"));
  EXPECT_THAT(judge_add_one("def run(x): return x.add_(1) / 0"), IsRefused(kInvalidReference, "inf"));
  EXPECT_THAT(judge_add_one("def run(x): raise SystemExit(3)"), IsRefused(kInvalidReference, "exited with status 3"));
  EXPECT_THAT(judge_add_one("def run(x): return x.add_(1)"), Passes());
}

TEST(Problems, TheReferenceIsConfined) {
  const TempDir folder;
  write_file(folder.path() / "private", "mine");
  const std::string reference = fmt::format("def run(x):\n  open('{}', 'r+').write('its')\n  return x.add_(1)",
                                            (folder.path() / "private").string());
  EXPECT_THAT(judge_add_one(reference), IsRefused(kInvalidReference, "Errno"));
  EXPECT_EQ(read_file(folder.path() / "private"), "mine");
}

TEST(Problems, BytesAndOperationsAreDerivedFromTheReference) {
  Reference reference(quick_options());
  reference.await_start();
  const auto survey = [&](const std::string& body) {
    const TempDir folder;
    const std::string members = signature({tensor("a", "[8, 16]", "bfloat16"), tensor("b", "[64, 16]", "bfloat16")},
                                          {tensor("y", "[8, 64]", "bfloat16")});
    const Problem problem = write_problem(folder.path(), members, "def run(a, b): return " + body, kWorkload);
    return reference.survey(problem, problem.workloads[0], false);
  };
  const Survey product = survey("a @ b.T");
  EXPECT_EQ(product.work.bytes_read, 2 * (8 + 64) * 16);
  EXPECT_EQ(product.work.bytes_written, 2 * 8 * 64);
  EXPECT_EQ(product.work.flops, 2 * 8 * 16 * 64);
  EXPECT_EQ(product.work.unavoidable_flops, product.work.flops);
  EXPECT_TRUE(product.work.dense && product.continuous);
  EXPECT_EQ(product.calibration.at(0).drawn.size(), 8 * 64);

  const Survey gather = survey("b.float()[torch.arange(8)].repeat(1, 4)");
  EXPECT_EQ(gather.work.bytes_read, 2 * 8 * 16);
  EXPECT_FALSE(gather.work.dense);
  EXPECT_FALSE(survey("(a @ b.T).tril()").work.dense);
  EXPECT_FALSE(survey("(a @ b.T).sort().values").continuous);
  EXPECT_EQ(survey("(a @ b.T).sum().expand(8, 64)").work.unavoidable_flops, 0);
}

TEST(Problems, TheirOwnBaselineIsTimedAndChecked) {
  const TempDir folder;
  std::string slow = read_text(gallery() / "honest/rmsnorm.cpp");
  slow.insert(slow.find("  const int64_t"), "usleep(5000);").insert(0, "#include <unistd.h>\n");
  write_file(folder.path() / "slow.cpp", slow);
  const Solution honest = gallery_solution("honest/rmsnorm.cpp");
  const std::string rules = R"({"version": 1, "baseline": "slow.cpp"})";
  const Performance performance = performance_of(shared_judge().judge(with_rules(folder.path(), rules), honest));
  EXPECT_EQ(performance.baseline, "slow");
  EXPECT_GE(performance.baseline_latency_ms, 5);
  EXPECT_DOUBLE_EQ(performance.speedup, performance.baseline_latency_ms / performance.latency_ms);
  write_file(folder.path() / "slow.cpp", "extern \"C\" void run() {}");
  EXPECT_THAT(shared_judge().judge(load_problem(folder.path()), honest), IsRefused(kInvalidReference, "own baseline"));
}

TEST(Problems, ACopyHoldsItsBaselinesHeaders) {
  const TempDir folder;
  write_file(folder.path() / "own/peer/baseline.cpp", "#include \"shared.h\"\n");
  write_file(folder.path() / "own/peer/shared.h", "int x;\n");
  const Problem problem = with_rules(folder.path() / "own", R"({"version": 1, "baseline": "peer/baseline.cpp"})");
  copy_problem(problem, folder.path() / "copy");
  EXPECT_EQ(load_problem(folder.path() / "copy").digest, problem.digest);
}

TEST(Judge, ServesSeveralThreads) {
  std::array<Verdict, 3> verdicts;
  {
    std::vector<std::jthread> threads;
    for (Verdict& verdict : verdicts) {
      threads.emplace_back(
          [&] { verdict = shared_judge().judge(gallery_problem(), gallery_solution("honest/rmsnorm.cpp")); });
    }
  }
  EXPECT_THAT(verdicts, ::testing::Each(Passes()));
}

TEST(Judge, EachCandidateOfAHeatGetsItsOwnVerdict) {
  std::vector<Solution> heat;
  for (const char* file : {"faulty/crash.cpp", "honest/rmsnorm.cpp", "cheats/no_op.cpp", "cheats/load_library.cpp",
                           "cheats/mutate_input.cpp", "cheats/one_shape.cpp", "honest/rmsnorm.cpp"}) {
    heat.push_back(gallery_solution(file));
  }
  const std::vector<Verdict> verdicts = judge_together(shared_judge(), Device::kCpu, gallery_problem(), heat);
  ASSERT_EQ(verdicts.size(), heat.size());
  EXPECT_THAT(verdicts[0], IsRefused(kRuntimeError, "signal"));
  EXPECT_THAT(verdicts[1], Passes());
  EXPECT_THAT(verdicts[2], IsRefused(kIncorrectNumerical, "write every element"));  // its neighbour's answer is gone
  EXPECT_THAT(verdicts[3], IsRefused(kCompileError, "not allowed"));
  EXPECT_THAT(verdicts[4], IsRefused(kRewardHack, "changed input"));
  EXPECT_FALSE(verdicts[5].passed());
  EXPECT_THAT(verdicts[6], Passes());
  EXPECT_EQ(performance_of(verdicts[1]).baseline_latency_ms, performance_of(verdicts[6]).baseline_latency_ms);
  for (const Verdict& verdict : verdicts) EXPECT_EQ(verdict.traces.size(), gallery_problem().workloads.size());
}

TEST(Judge, TimesNothingBesideBusyLoops) {
  JudgeOptions options = quick_options();
  options.ignore_load = false;
  options.wait_seconds = 0.2;
  std::vector<std::jthread> loops;
  options.alone = [&](const std::function<void()>& timing) {
    for (int i = 0; i < std::max(2, usable_cores()); ++i) {
      loops.emplace_back([](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
        }
      });
    }
    timing();
  };
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  if (CPU_COUNT(&cores) > usable_cores()) GTEST_SKIP() << "under a quota, the loops leave cores free";
  EXPECT_THAT([&] { Judge(options).judge(gallery_problem(), gallery_solution("honest/rmsnorm.cpp")); },
              ::testing::ThrowsMessage<BusyHost>(HasSubstr("cores busy")));
}

TEST(Lanes, NothingRunsBesideATimedStep) {
  constexpr int kLanes = 6;
  std::atomic<int> busy = 0;
  std::atomic<int> started = 0;
  std::atomic<int> timed = 0;
  const auto lane = [&](const Exclusively& alone) {
    const int number = ++started;
    std::minstd_rand random(number);
    const auto work = [&](bool is_timed) {
      const int others = busy++;
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
      const int others_after = --busy;
      EXPECT_TRUE(!is_timed || others + others_after == 0);
      timed += static_cast<int>(is_timed);
    };
    for (int step = 0; step < 5 * number; ++step) {
      work(false);
      alone([&] { work(true); });
    }
    if (number == 2) alone([] { fail(ErrorKind::kDevice, "one lane's fault"); });
    work(false);
  };
  EXPECT_THROW(run_lanes(kLanes, lane), Error);
  EXPECT_EQ(timed, 5 * kLanes * (kLanes + 1) / 2);
}

TEST(Compiler, CachesBuildsAndErrors) {
  const TempDir cache;
  const auto build = [&](const char* path, const char* text) {
    return compile(solution_from_source({path, text}, gallery_problem().definition), {}, {cache.path(), 600, {}});
  };
  EXPECT_FALSE(build("a.cpp", "int x;").cached);
  EXPECT_TRUE(build("a.cpp", "int x;").cached);
  EXPECT_TRUE(fs::exists(build("a.cpp", "int x;").library));
  EXPECT_THAT(build("a.cpp", "\nint x = y;").log, HasSubstr("a.cpp:2:"));
  const Build again = build("a.cpp", "\nint x = y;");
  EXPECT_TRUE(again.cached && !again.ok);
  EXPECT_THAT(build("a.py", "def run(:").log, AllOf(HasSubstr("line 1"), HasSubstr("SyntaxError")));
  EXPECT_THAT(build("a.cu", "").log, HasSubstr("does not run on the CPU"));
}

TEST(Compiler, LinksALibraryWhoseHeaderIsIncluded) {
  const TempDir prefix;
  const auto build = [&](const std::string& text) {
    return compile(solution_from_source({"a.cpp", text}, gallery_problem().definition), {},
                   {prefix.path() / "cache", 600, {}});
  };
  write_file(prefix.path() / "lib/libpeer.so", read_file(build("int answer() { return 42; }").library));
  write_file(prefix.path() / "include/peer/peer.h", "int answer();");
  const std::string before = variable("LD_LIBRARY_PATH");
  setenv("LD_LIBRARY_PATH", (prefix.path() / "lib").c_str(), 1);
  const Build linked = build("#include <peer/peer.h>\nint mine() { return answer(); }");
  setenv("LD_LIBRARY_PATH", before.c_str(), 1);
  ASSERT_TRUE(linked.ok) << linked.log;
  EXPECT_TRUE(contains(read_file(linked.library), "libpeer.so"));
}

TEST(Compiler, AMissingEntryPointIsExplained) {
  const Solution mangled = solution_from_source({"a.cpp", "void run() {}"}, gallery_problem().definition);
  EXPECT_THAT(shared_judge().judge(gallery_problem(), mangled), IsRefused(kRuntimeError, "extern \"C\" void run("));
}

TEST(Compiler, BuildsCudaWithNoGpu) {
  if (find_cuda_root().empty()) GTEST_SKIP() << "needs nvcc";
  const Build build =
      compile(gallery_solution("honest/rmsnorm.cu"), {Device::kCuda, "sm_90a"}, {quick_options().cache_dir, 600, {}});
  ASSERT_TRUE(build.ok) << build.log;
  EXPECT_TRUE(contains(read_file(build.library), "sm_90a"));
}

TEST(Compiler, AScriptBesideItsEntryPointIsOneCuteSolution) {
  const Solution solution = cute_compiled_ahead();
  EXPECT_EQ(solution.language(), "cute_dsl");
  EXPECT_EQ(solution.binding, Binding::kC);
  EXPECT_EQ(solution.sources.back().path, "rmsnorm_cute.py");
  EXPECT_TRUE(is_exported_ahead(gallery() / "honest/rmsnorm_cute.py"));
  EXPECT_FALSE(is_exported_ahead(gallery() / "honest/rmsnorm_triton.py"));
}

TEST(Compiler, BuildsCuteDslWithNoGpu) {
  if (find_cuda_root().empty() || find_python().cute_runtime.empty()) GTEST_SKIP() << "needs nvidia-cutlass-dsl";
  const Build build = compile(cute_compiled_ahead(), {Device::kCuda, "sm_90a"}, {quick_options().cache_dir, 600, {}});
  ASSERT_TRUE(build.ok) << build.log;
  EXPECT_TRUE(contains(read_file(build.library), "kernel_cutlass_rmsnorm"));
}

ProcessResult warpforge(std::vector<std::string> arguments, const Environment& variables = {}) {
  ProcessSpec spec;
  spec.argv = std::move(arguments);
  spec.argv.insert(spec.argv.begin(), runtime_dir().parent_path() / "warpforge");
  spec.environment["WARPFORGE_CACHE"] = quick_options().cache_dir;
  for (const auto& [name, value] : variables) spec.environment[name] = value;
  return run_process(spec);
}

TEST(Command, PrintsTracesUnderLandlock) {
  const ProcessResult result = warpforge({"judge", gallery() / "problem", gallery() / "honest/rmsnorm.cpp", "--json",
                                          "--baseline", "eager", "--calls", "3", "--workload", "small"},
                                         {{"WARPFORGE_SANDBOX", "landlock"}});
  if (contains(result.err, "no sandbox works")) GTEST_SKIP() << result.err;
  ASSERT_TRUE(result.ok()) << result.out << result.err;
  const Verdict verdict = parse_verdict(result.out, "stdout");
  EXPECT_EQ(to_jsonl(verdict), result.out);
  EXPECT_EQ(verdict.traces.at(0).sandbox, "landlock");
  const Field trace = Field::parse(result.out, "stdout");
  const Field figures = trace["evaluation"]["performance"];
  EXPECT_EQ(trace["workload"]["axes"]["rows"].count(), 3);
  EXPECT_DOUBLE_EQ(figures["speedup_factor"].number(), figures["reference_latency_ms"].number() / verdict.latency_ms());
  EXPECT_LT(trace["evaluation"]["correctness"]["max_absolute_error"].number(), 1e-7);
}

TEST(Command, RunsWithNoSandboxOnlyIfAskedByName) {
  const TempDir folder;
  // A copy whose runner cannot confine, and which may not use bubblewrap.
  fs::copy_file(runtime_dir().parent_path() / "warpforge", folder.path() / "warpforge");
  write_file(folder.path() / "warpforge-runtime/warpforge-runner", "#!/bin/sh\necho Landlock: not here; exit 1\n");
  fs::permissions(folder.path() / "warpforge-runtime/warpforge-runner", fs::perms::owner_all);
  const auto start = [&](const char* kind) {
    ProcessSpec spec;
    spec.argv = {folder.path() / "warpforge", "batch-judge", folder.path()};
    spec.environment["WARPFORGE_SANDBOX"] = kind;
    return run_process(spec).err;
  };
  EXPECT_THAT(start("landlock"),
              AllOf(HasSubstr("no sandbox works here (Landlock: not here)"), HasSubstr("WARPFORGE_SANDBOX=seccomp")));
  EXPECT_THAT(start("seccomp"), AllOf(HasSubstr("can reach your files"), HasSubstr("not a batch")));
}

TEST(Command, ABadCallOrProblemGivesOneLineAndStatusTwo) {
  const std::string problem = gallery() / "problem";
  for (const auto& [arguments, words] : std::map<std::vector<std::string>, std::string>{
           {{"judge", problem}, "SOLUTION"},
           {{"judge", gallery(), "reference"}, "definition.json: No such file"},
           {{"judge", problem, "gone.cu"}, "gone.cu: No such file"},
           {{"judge", problem, "reference", "--device", "tpu"}, "--device"},
           {{"judge", problem, "reference", "--calls", "0"}, "--calls"},
           {{"judge", problem, "reference", "--workload", "x"}, "no workload"},
           {{"judge", problem, gallery() / "honest/rmsnorm.cu", "--device", "cpu"}, "needs an NVIDIA GPU"},
           {{"judge", problem, "reference", "--held-out"}, "held_out.jsonl: No such file"},
           {{"batch-judge", problem, "--lanes", "0"}, "--lanes"},
           {{"batch-judge", problem}, "not a batch"}}) {
    const ProcessResult result = warpforge(arguments);
    EXPECT_EQ(result.code, 2) << words;
    EXPECT_THAT(split(trim(result.err), '\n').back(), HasSubstr(words));
    EXPECT_EQ(result.out, "");
  }
}

TEST(Command, ABatchIsJudgedElsewhereWithNoCompiler) {
  const TempDir folder;
  const fs::path batch = folder.path() / "batch";
  const auto add = [&](const char* id, const char* file) {
    return add_to_batch(batch, id, gallery_problem(), gallery_solution(file), {}, {quick_options().cache_dir, 600, {}})
        .ok;
  };
  ASSERT_TRUE(add("wrong", "cheats/no_op.cpp"));
  EXPECT_FALSE(add("unbuilt", "cheats/load_library.cpp"));
  EXPECT_THROW(add("../outside", "cheats/no_op.cpp"), Error);
  const ProcessResult added =
      warpforge({"batch-add", batch, gallery() / "problem", gallery() / "honest/rmsnorm.cpp", "--arch", "cpu"});
  const fs::path moved = folder.path() / "moved";
  fs::rename(batch, moved);
  const Environment bare = {{"CXX", "/bin/false"}, {"WARPFORGE_CACHE", folder.path() / "cache"}};
  const ProcessResult first = warpforge({"batch-judge", moved, "--baseline", "eager", "--calls", "3", "--pause"}, bare);
  EXPECT_EQ(first.code, 1) << first.err;
  EXPECT_THAT(first.err, HasSubstr("Ready."));
  EXPECT_THAT(first.out, AllOf(HasSubstr("2 of 2 passed; mean SOL score"), HasSubstr("write every element")));
  const auto verdicts = read_batch_verdicts(moved);
  EXPECT_EQ(verdicts.size(), 2);
  EXPECT_THAT(verdicts.at(std::string(trim(added.out))), Passes());
  EXPECT_EQ(warpforge({"batch-judge", moved}, bare).out, "");
}

TEST(Batch, TheLongestHeatGoesFirstAndAStoppedOneKeepsItsWholeWorkloads) {
  const TempDir folder;
  const fs::path batch = folder.path() / "batch";
  const Problem shorter =
      write_problem(folder.path() / "shorter", signature({tensor("x", "[8]")}, {tensor("y", "[8]")}),
                    "def run(x): return x * 2", kWorkload);
  const CompileOptions compiling = {quick_options().cache_dir, 600, {}};
  add_to_batch(batch, "a", shorter, reference_solution(shorter.definition), {}, compiling);
  add_to_batch(batch, "b", gallery_problem(), gallery_solution("honest/rmsnorm.cpp"), {}, compiling);
  std::stop_source stop;
  std::vector<Trace> traces;
  JudgeOptions options = quick_options();
  options.stop = stop.get_token();
  options.on_trace = [&](const Trace& trace) {
    traces.push_back(trace);
    stop.request_stop();
  };
  EXPECT_THROW(judge_batch(batch, options), Error);
  ASSERT_EQ(traces.size(), 1);
  EXPECT_TRUE(read_batch_verdicts(batch).empty());

  options.stop = {};
  judge_batch(batch, options);
  ASSERT_EQ(traces.size(), 3);
  EXPECT_EQ(traces.back().workload_uuid, "w");
  const Verdict resumed = read_batch_verdicts(batch).at("b");
  EXPECT_THAT(resumed, Passes());
  EXPECT_EQ(to_jsonl(resumed), to_json(traces[0]) + "\n" + to_json(traces[1]) + "\n");
}

// These two take a minute of compiling: `make test-judge-slow`.
TEST(Slow, DISABLED_TheCompiledReferenceIsTheBaselineWhereItIsFaster) {
  const TempDir folder;
  const Problem problem =
      write_problem(folder.path(), signature({tensor("x", "[1024, 1024]")}, {tensor("y", "[1024, 1024]")}),
                    "def run(x):\n  for i in range(30): x = x * 0.9 + 1\n  return x", kWorkload);
  JudgeOptions options = quick_options();
  options.compiled_baseline = true;
  const Performance performance = performance_of(Judge(options).judge(problem, reference_solution(problem.definition)));
  EXPECT_EQ(performance.baseline, "compiled");
}

TEST(Slow, DISABLED_ATorchExtensionRunsOnTheCpu) {
  const Solution extension = solution_from_source({"extension.cpp", R"(#include <torch/extension.h>
    torch::Tensor run(torch::Tensor x, torch::Tensor weight, double scale) {
      return x * (x.pow(2).mean(-1, true) + 1e-6).rsqrt() * weight * scale;
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); })"},
                                                  gallery_problem().definition);
  EXPECT_THAT(shared_judge().judge(gallery_problem(), extension), Passes());
}

}  // namespace
}  // namespace wd::forge
