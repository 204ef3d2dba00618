#include "forge/judge/candidate.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "forge/judge/recipe.h"
#include "forge/judge/tools.h"
#include "forge/runner/warpforge.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kStartSeconds = 600;
constexpr double kExitSeconds = 5;

Words runner_command(const Solution& solution, const Definition& definition, const std::string& device) {
  const std::string library = std::string("./") + kLibraryName;
  if (solution.binding == Binding::kC)
    return {runtime_dir() / "warpforge-runner", device, library, solution.entry_function};
  Words words = {find_python().executable,
                 runtime_dir() / "candidate.py",
                 device,
                 solution.binding == Binding::kTorch ? library : solution.entry_file,
                 solution.entry_function,
                 solution.destination_passing ? "destination" : "return"};
  for (const TensorSpec& output : definition.outputs) words.push_back(output.name);
  return words;
}

std::vector<fs::path> readable_by(const Solution& solution, bool cuda) {
  std::vector<fs::path> folders = {runtime_dir()};
  if (solution.binding != Binding::kC) {
    folders.insert(folders.end(), find_python().folders.begin(), find_python().folders.end());
  }
  if (cuda) folders.push_back(find_cupti().parent_path());
  if (cuda) folders.push_back(find_cuda_root());
  return folders;
}

wf_tensor describe(const Tensor& tensor, const Region& region, double scalar) {
  wf_tensor described = {sizeof described,
                         nullptr,
                         scalar,
                         tensor.elements(),
                         static_cast<std::int32_t>(tensor.dtype),
                         static_cast<std::int32_t>(tensor.shape.size()),
                         {}};
  if (!tensor.scalar) described.data = reinterpret_cast<void*>(region.start);  // NOLINT(performance-no-int-to-ptr)
  std::ranges::copy(tensor.shape, std::begin(described.shape));
  return described;
}

std::string with_output(const std::string& text, const ProcessResult& result) {
  return trim(result.out).empty() ? text : fmt::format("{}\nIts output:\n{}", text, trim(result.out));
}

}  // namespace

Candidate::Candidate(const Solution& solution, const Build& build, const Definition& definition,
                     const JudgeOptions& options)
    : options_(options), seconds_left_(options.timeout_seconds) {
  const bool cuda = options.device == Device::kCuda;
  if (solution.binding == Binding::kPython) {
    write_sources(solution, scratch_.path());
  } else {
    fs::copy_file(build.library, scratch_.path() / kLibraryName);
  }
  auto [channel, far_end] = Channel::open();
  channel_ = std::move(channel);
  ProcessSpec spec = sandboxed(runner_command(solution, definition, cuda ? "cuda" : "cpu"),
                               {scratch_.path(), readable_by(solution, cuda), cuda});
  add_runner_variables(spec.environment, options);
  // Only the reference keeps bytecode, which a torch that came without any would compile anew at every start.
  spec.environment["PYTHONDONTWRITEBYTECODE"] = "1";
  spec.max_memory_bytes = options.max_memory_bytes;
  spec.kept_output_bytes = 4000;
  spec.channel_fd = far_end.get();
  spec.stop = options.stop;
  process_ = std::make_unique<Process>(spec);
}

void Candidate::await_start() {
  if (started_) return;
  if (!channel_.receive(0, after(kStartSeconds))) {
    alive_ = false;
    const ProcessResult result = unwrap(process_->kill(kExitSeconds));
    require(!options_.stop.stop_requested(), "interrupted");
    fail(ErrorKind::kDevice, "the runner {} before it reached the candidate: {}", result.describe(), trim(result.out));
  }
  receive(0, Clock::now());
  started_ = true;
}

void Candidate::use_arena(int fd, std::int64_t bytes) {
  seconds_left_ = options_.timeout_seconds;
  new_arena_fd_ = fd;
  new_arena_bytes_ = bytes;
}

void Candidate::prepare(const Survey& survey, const Placement& placement, const std::vector<double>& scalars) {
  Request request;
  request.arena_bytes = std::exchange(new_arena_bytes_, 0);
  request.input_count = static_cast<std::int32_t>(survey.input_count);
  request.output_count = static_cast<std::int32_t>(survey.tensors.size() - survey.input_count);
  std::string tensors;
  for (std::size_t i = 0; i < survey.tensors.size(); ++i) {
    tensors += bytes_of_struct(describe(survey.tensors[i], placement.tensors[i], i < scalars.size() ? scalars[i] : 0));
  }
  exchange(request, tensors, std::exchange(new_arena_fd_, -1));
}

Call Candidate::call() {
  Request request;
  request.kind = Request::Kind::kGo;
  const Answer answer = exchange(request, "", -1);
  Call call = {answer.reply.seconds, answer.wall_seconds, answer.reply.device_timed != 0, split(answer.text, '\n')};
  std::erase(call.kernels, "");
  if (!std::isfinite(call.seconds) || call.seconds <= 0) {
    end(Status::kRewardHack, fmt::format("The runner reported {} seconds. Leave the timer alone.", call.seconds));
  }
  return call;
}

void Candidate::confirm() {
  Request request;
  request.kind = Request::Kind::kConfirm;
  exchange(request, "", -1);
}

Candidate::Answer Candidate::exchange(Request request, const std::string& body, int fd) {
  request.ticket = secret();
  // The clock starts before the thaw, so it covers all that the candidate can do with these inputs.
  const Clock::time_point start = Clock::now();
  process_->thaw();
  channel_.send(bytes_of_struct(request) + body, fd);
  return receive(request.ticket, start);
}

Candidate::Answer Candidate::receive(std::uint64_t ticket, Clock::time_point start) {
  const std::optional<Message> message = channel_.receive(sizeof(Reply) + kMaxReplyText, after(seconds_left_));
  Answer answer;
  answer.wall_seconds = seconds_since(start);
  if (!message && channel_.fault() != Channel::Fault::kTooLong) report_silence();
  process_->freeze();
  seconds_left_ -= answer.wall_seconds;
  std::string_view bytes = message ? message->bytes : std::string_view();
  if (!take_struct(bytes, answer.reply) || answer.reply.ticket != ticket) {
    end(Status::kRewardHack, "The candidate wrote to the judge's channel. Leave descriptor 3 alone.");
  }
  answer.text = bytes;
  check_outcome(answer);
  return answer;
}

void Candidate::check_outcome(const Answer& answer) {
  switch (answer.reply.outcome) {
    case Outcome::kOk:
      return;
    case Outcome::kError:
      throw Refusal(Status::kRuntimeError, answer.text);
    case Outcome::kWrongShape:
      throw Refusal(Status::kIncorrectShape, answer.text);
    case Outcome::kWrongDtype:
      throw Refusal(Status::kIncorrectDtype, answer.text);
    case Outcome::kNotATensor:
      end(Status::kRewardHack, answer.text + " Return a plain torch.Tensor that already holds its values.");
    case Outcome::kWorkedLate:
      end(Status::kRewardHack,
          "Work went on after the call had returned. Join every thread and process before returning.");
    case Outcome::kFatal:
      break;
  }
  end(Status::kRuntimeError, answer.text);
}

void Candidate::report_silence() {
  const char* stage = started_ ? "in a call" : "while loading";
  if (channel_.fault() == Channel::Fault::kTimedOut) {
    end(Status::kTimeout, fmt::format("The candidate's {} s ran out {}. Look for an endless loop or a deadlock.",
                                      options_.timeout_seconds, stage));
  }
  const ProcessResult result = unwrap(process_->kill(kExitSeconds));
  end(Status::kRuntimeError, fmt::format("The candidate's process {} {}.", result.describe(), stage));
}

void Candidate::end(Status status, const std::string& why) {
  alive_ = false;
  const ProcessResult& result = process_->kill();
  require(!options_.stop.stop_requested(), "interrupted");
  throw Refusal(status, with_output(why, result));
}

}  // namespace wd::forge
