#include "forge/judge/reference.h"

#include <nlohmann/json.hpp>

#include <cstring>
#include <fstream>

#include "base/error.h"
#include "forge/judge/tools.h"
#include "forge/runner/warpforge.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kStepSeconds = 900;  // torch.compile can take minutes
constexpr std::size_t kCalibrationElements = 1U << 16;

Sample read_sample(const std::string& bytes, std::size_t sample_size) {
  Sample sample;
  sample.drawn.resize(bytes.size() / sizeof(Element));
  if (!sample.drawn.empty()) std::memcpy(sample.drawn.data(), bytes.data(), sample.drawn.size() * sizeof(Element));
  for (; sample.drawn.size() > sample_size; sample.drawn.pop_back()) sample.worst.push_back(sample.drawn.back());
  return sample;
}

// A problem may name any path, and its code gets to read what is there.
void require_safetensors(const fs::path& file) {
  std::array<char, sizeof(std::uint64_t) + 1> opening{};
  std::ifstream(file).read(opening.data(), opening.size());
  const bool short_header = opening[sizeof(std::uint64_t) - 1] == 0;
  if (!short_header || opening.back() != '{') fail(ErrorKind::kBadFile, "{}: not a safetensors file", file.string());
}

void read_tensors(const Field& list, const std::vector<TensorSpec>& specs, std::vector<Tensor>& tensors) {
  const std::vector<Field> items = list.items();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const Field& item = items.at(i);
    const std::optional<DType> dtype = parse_dtype(item["dtype"].text());
    Tensor tensor = {specs[i].name, dtype.value_or(DType::kUInt8), !item["shape"], {}};
    if (!tensor.scalar) {
      for (const Field& extent : item["shape"].items()) tensor.shape.push_back(extent.count());
    }
    if (!dtype || tensor.shape.size() > WF_MAX_RANK) {
      throw Refusal(Status::kInvalidReference,
                    fmt::format("The judge cannot hold '{}': {}.", tensor.name, item.json()));
    }
    tensors.push_back(std::move(tensor));
  }
}

void check_output_shape(const Tensor& output, const Shape& declared) {
  // Definitions differ on whether a 4-bit tensor's last extent counts values or bytes.
  if (output.shape == declared || precision_bits(output.dtype) == 2) return;
  throw Refusal(Status::kInvalidReference,
                fmt::format("The reference's output '{}' has the shape {}, not the declared {}.", output.name,
                            dump(output.shape), dump(declared)));
}

std::vector<bool> read_flags(const Field& list) {
  std::vector<bool> flags;
  for (const Field& item : list.items()) flags.push_back(item.boolean_or(true));
  return flags;
}

}  // namespace

void add_runner_variables(Environment& environment, const JudgeOptions& options) {
  environment["PYTHONUNBUFFERED"] = "1";
  environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1";  // or it leaves a pool of processes running
  // Idle OpenMP threads must not spin through the other process's call.
  environment["OMP_WAIT_POLICY"] = "passive";
  if (options.device == Device::kCpu) {
    // Freed memory stays with the process. Otherwise temporaries are faulted in anew, in some runs and not in others.
    environment["GLIBC_TUNABLES"] = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296";
    environment["CUDA_VISIBLE_DEVICES"] = "";
    return;
  }
  if (!options.gpu.empty()) environment["CUDA_VISIBLE_DEVICES"] = options.gpu;
  if (const fs::path cupti = find_cupti(); !cupti.empty()) environment["WARPFORGE_CUPTI"] = cupti;
}

Reference::Reference(const JudgeOptions& options) : stop_(options.stop) {
  auto [channel, far_end] = Channel::open();
  channel_ = std::move(channel);
  const bool cuda = options.device == Device::kCuda;
  fs::create_directories(options.cache_dir / "inductor");
  Sandbox sandbox = {scratch_.path(), find_python().folders, cuda, fs::canonical(options.cache_dir / "inductor")};
  sandbox.readable.push_back(data_.path());
  if (cuda) sandbox.readable.insert(sandbox.readable.end(), {find_cupti().parent_path(), find_cuda_root()});
  // For torch.compile.
  if (const std::optional<fs::path> compiler = find_program("g++"))
    sandbox.readable.push_back(fs::canonical(*compiler).parent_path().parent_path());
  ProcessSpec spec =
      sandboxed({find_python().executable, runtime_dir() / "reference.py", cuda ? "cuda" : "cpu"}, sandbox);
  add_runner_variables(spec.environment, options);
  spec.environment["TORCHINDUCTOR_CACHE_DIR"] = sandbox.cache;
  spec.max_output_bytes = 0;  // it may serve for days
  spec.kept_output_bytes = 2000;
  spec.channel_fd = far_end.get();
  spec.stop = stop_;
  process_ = std::make_unique<Process>(spec);
}

void Reference::await_start() {
  if (!libs_.empty()) return;
  try {
    const Field hello = receive(0).fields;
    for (const Field& lib : hello["libs"].members()) libs_[lib.key()] = lib.text();
    device_id_ = hello["device_id"].text();
  } catch (const Refusal& refusal) {
    fail(ErrorKind::kDevice, "{}: {}", find_python().executable.string(), refusal.what());
  }
}

Message Reference::next_message() {
  std::optional<Message> message = channel_.receive(std::size_t{1} << 30, after(kStepSeconds));
  if (message) return std::move(*message);
  healthy_ = false;
  const bool late = channel_.fault() == Channel::Fault::kTimedOut;
  const ProcessResult result = unwrap(process_->kill(late ? 0 : 5));
  require(!stop_.stop_requested(), "interrupted");
  throw Refusal(Status::kInvalidReference, fmt::format("The reference's process {}.\n{}",
                                                       late ? "ran out of time" : result.describe(), trim(result.out)));
}

Reference::Answer Reference::receive(std::size_t sample_size) {
  Message head = next_message();
  Answer answer = {Field::parse(std::move(head.bytes), "the reference's answer"), {}, std::move(head.attached)};
  for (std::int64_t i = answer.fields["samples"].count(); i > 0; --i) {
    answer.samples.push_back(read_sample(next_message().bytes, sample_size));
  }
  if (const Field error = answer.fields["error"]) {
    // Some CUDA errors spoil a process for good.
    healthy_ = !contains(error.text(), "CUDA");
    blame_full_disk(scratch_.path(), error.text());
    throw Refusal(Status::kInvalidReference, "The problem's own code failed:\n" + error.text());
  }
  return answer;
}

Reference::Answer Reference::ask(const Json& request, std::size_t sample_size) {
  channel_.send(dump(request));
  return receive(sample_size);
}

Json Reference::describe_inputs(const Problem& problem, const Workload& workload) {
  Json inputs = Json::object();
  std::set<fs::path> wanted;
  for (std::size_t i = 0; i < workload.inputs.size(); ++i) {
    const TensorSpec& spec = problem.definition.inputs[i];
    const InputSource& input = workload.inputs[i];
    inputs[spec.name]["shape"] = spec.scalar ? Json() : Json(shape_of(spec, workload));
    if (input.kind != InputSource::Kind::kSafetensors) continue;
    const fs::path file = data_file(problem, workload, input);
    const fs::path copy = data_.path() / (input.digest + ".safetensors");
    inputs[spec.name]["file"] = copy.string();
    inputs[spec.name]["origin"] = file.string();
    if (!wanted.insert(copy).second || fs::exists(copy)) continue;
    require_safetensors(file);
    const fs::path partial = data_.path() / "partial";
    fs::copy_file(file, partial, fs::copy_options::overwrite_existing);
    require(sha256_of_file(partial) == input.digest, "{}: it has changed since its problem was loaded", file.string());
    fs::rename(partial, copy);
  }
  for (const auto& entry : fs::directory_iterator(data_.path())) {
    if (!wanted.contains(entry.path())) fs::remove(entry.path());
  }
  return inputs;
}

Reference::Answer Reference::ask_for_survey(const Problem& problem, const Workload& workload, bool compile) {
  const Definition& definition = problem.definition;
  const Json request = {{"step", "survey"},
                        {"digest", sha256(definition.reference)},
                        {"definition", Json::parse(definition.json)},
                        {"workload", Json::parse(workload.json)},
                        {"axes", workload.axes},
                        {"inputs", describe_inputs(problem, workload)},
                        {"seed", secret()},
                        {"samples", kCalibrationElements},
                        {"compile", compile}};
  Answer answer = ask(request, kCalibrationElements);
  if (answer.fields["random"].boolean_or(false)) {
    throw Refusal(Status::kInvalidReference,
                  "The reference is random: the same inputs give other outputs. Make its random numbers an input.");
  }
  if (answer.fields["responds"].boolean_or(false)) responsive_.insert(problem.digest);
  return answer;
}

// One workload may well be constant, such as attention with no keys, if another is not.
void Reference::require_response_to_inputs(const Problem& problem, const Workload& current) {
  for (const Workload& other : problem.workloads) {
    if (!responsive_.contains(problem.digest) && other.uuid != current.uuid) ask_for_survey(problem, other, false);
  }
  if (responsive_.contains(problem.digest)) return;
  throw Refusal(Status::kInvalidReference,
                "The reference's output is the same for every draw of its inputs, up to rounding, so a kernel that "
                "writes constants would win.");
}

Survey Reference::survey(const Problem& problem, const Workload& workload, bool compile) {
  const Definition& definition = problem.definition;
  Answer answer = ask_for_survey(problem, workload, compile);
  Survey survey;
  read_tensors(answer.fields["inputs"], definition.inputs, survey.tensors);
  survey.input_count = survey.tensors.size();
  read_tensors(answer.fields["outputs"], definition.outputs, survey.tensors);
  const Field work = answer.fields["work"];
  survey.work.bytes_read = work["bytes_read"].number();
  survey.work.flops = work["flops"].number();
  survey.work.unavoidable_flops = work["unavoidable_flops"].number();
  survey.work.operand_bytes = static_cast<int>(work["operand_bytes"].count());
  survey.work.dense = work["dense"].boolean_or(false);
  for (std::size_t i = 0; i < definition.outputs.size(); ++i) {
    const Tensor& output = survey.tensors[survey.input_count + i];
    check_output_shape(output, shape_of(definition.outputs[i], workload));
    survey.work.bytes_written += static_cast<double>(output.bytes());
  }
  survey.continuous = work["continuous"].boolean_or(false);
  survey.calibration = std::move(answer.samples);
  survey.notes = answer.fields["notes"].texts();
  if (!responsive_.contains(problem.digest)) {
    require_response_to_inputs(problem, workload);
    ask_for_survey(problem, workload, compile);
  }
  return survey;
}

Descriptor Reference::create_arena(std::int64_t bytes) {
  return ask({{"step", "create_arena"}, {"bytes", bytes}}).attached;
}

std::vector<double> Reference::draw(int style, bool keep_scalars) {
  std::vector<double> scalars;
  const Json request = {{"step", "draw"}, {"seed", secret()}, {"style", style}, {"keep_scalars", keep_scalars}};
  for (const Field& value : ask(request).fields["scalars"].items()) {
    scalars.push_back(std::strtod(value.text().c_str(), nullptr));
  }
  return scalars;
}

void Reference::fill(const Survey& survey, const Placement& placement) {
  Json request = {{"step", "fill"}, {"guard_byte", placement.guard_byte}, {"inputs", Json::array()}};
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    const auto [start, size] = placement.tensors[i];
    request[i < survey.input_count ? "inputs" : "outputs"].push_back(
        {start, size, poison_byte(survey.tensors[i].dtype)});
  }
  for (const auto [start, size] : placement.guards) request["guards"].push_back({start, size});
  ask(request);
}

ReferenceTimes Reference::solve() {
  const Field times = ask({{"step", "solve"}}).fields;
  return {times["eager"].number(), times["compiled"] ? std::optional(times["compiled"].number()) : std::nullopt};
}

Inspection Reference::inspect(std::size_t sample_size) {
  Answer answer = ask({{"step", "inspect"}, {"samples", sample_size}}, sample_size);
  return {read_flags(answer.fields["changed_inputs"]), read_flags(answer.fields["broken_guards"]),
          std::move(answer.samples)};
}

Field Reference::trace(const Json& request) { return ask(request).fields; }

double Reference::longest_preemption() { return ask({{"step", "probe_card"}}).fields["seconds"].number(); }

int Reference::clock_mhz() { return static_cast<int>(ask({{"step", "clock"}}).fields["mhz"].count()); }

}  // namespace wd::forge
