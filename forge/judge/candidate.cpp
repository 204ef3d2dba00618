#include "forge/judge/candidate.h"

#include <sys/socket.h>

#include <algorithm>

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
constexpr int kOwnProcesses = 4;  // the supervisor, its two empty children and the runner

Words runner_command(const Solution& solution, const Definition& definition, const std::string& device) {
  const std::string library = std::string("./") + kLibraryName;
  if (solution.binding == Binding::kC)
    return {runtime_dir() / "warpforge-runner", device, library, solution.entry_function};
  Words words = {find_python().executable,
                 runtime_dir() / "candidate.py",
                 device,
                 solution.binding == Binding::kPython ? solution.entry_file : library,
                 solution.entry_function,
                 solution.binding == Binding::kTvmFfi ? "tvm-ffi" : "module",
                 solution.destination_passing ? "destination" : "return"};
  for (const TensorSpec& output : definition.outputs) words.push_back(output.name);
  return words;
}

std::vector<fs::path> readable_by(const Solution& solution, bool cuda) {
  std::vector<fs::path> folders;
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

// By its number in our own namespace.
pid_t maker_of(const Descriptor& socket) {
  ucred maker = {};
  socklen_t size = sizeof maker;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &maker, &size);
  require(maker.pid > 0, "this kernel does not say which process made a socket");
  return maker.pid;
}

}  // namespace

Candidate::Candidate(Role role, const Solution& solution, const Build& build, const Definition& definition,
                     const JudgeOptions& options)
    : role_(role), options_(options), seconds_left_(options.timeout_seconds) {
  const bool cuda = options.device == Device::kCuda;
  const std::string device = cuda ? "cuda" : "cpu";
  const std::string runner = runtime_dir() / "warpforge-runner";
  const bool replays = role == Role::kReplayer || role == Role::kProfiler;
  request_.counts = role == Role::kProfiler;
  request_.times_itself = role != Role::kCandidate;
  request_.returns = !solution.destination_passing && solution.binding != Binding::kC;
  if (!replays && solution.binding == Binding::kPython) {
    write_sources(solution, scratch_.path());
  } else if (!replays) {
    fs::copy_file(build.library, scratch_.path() / kLibraryName);
  }
  auto [channel, far_end] = Channel::open();
  channel_ = std::move(channel);
  ProcessSpec spec = sandboxed(replays ? Words{runner, "replay"} : runner_command(solution, definition, device),
                               {scratch_.path(), readable_by(solution, cuda), cuda, {}, {runner, "supervise", device}});
  add_runner_variables(spec.environment, options);
  spec.max_memory_bytes = options.max_memory_bytes;
  spec.kept_output_bytes = 4000;
  spec.channel_fd = far_end.get();
  spec.stop = options.stop;
  process_ = std::make_unique<Process>(spec);
}

void Candidate::await_start() {
  if (started_) return;
  const std::optional<Message> hello = channel_.receive(0, after(kStartSeconds));
  if (!hello) {
    alive_ = false;
    const ProcessResult result = unwrap(process_->kill(kExitSeconds));
    require(!options_.stop.stop_requested(), "interrupted");
    fail(ErrorKind::kDevice, "the runner {} before it reached the candidate: {}", result.describe(), trim(result.out));
  }
  supervisor_ = maker_of(hello->attached);
  receive(Clock::now());
  started_ = true;
}

void Candidate::use_arena(int fd, std::int64_t bytes) {
  renew_time_limit();
  new_arena_fd_ = fd;
  new_arena_bytes_ = bytes;
}

void Candidate::prepare(const Survey& survey, const Placement& placement, const std::vector<double>& scalars,
                        bool record) {
  request_.ticket = secret();
  request_.arena_bytes = std::exchange(new_arena_bytes_, 0);
  request_.input_count = static_cast<std::int32_t>(survey.input_count);
  request_.output_count = static_cast<std::int32_t>(survey.tensors.size() - survey.input_count);
  request_.records = record;
  std::string tensors;
  for (std::size_t i = 0; i < survey.tensors.size(); ++i) {
    tensors += bytes_of_struct(describe(survey.tensors[i], placement.tensors[i], i < scalars.size() ? scalars[i] : 0));
  }
  exchange(Request::Kind::kPrepare, tensors, std::exchange(new_arena_fd_, -1));
  prepared_ = true;
}

Call Candidate::call() {
  prepared_ = false;
  const Answer answer = exchange(Request::Kind::kGo);
  const Reply& reply = answer.reply;
  Call call = {reply.supervised_seconds, answer.wall_seconds, false, split(answer.text, '\n')};
  std::erase(call.kernels, "");
  if (request_.times_itself) {
    call.seconds = reply.seconds;
    call.device_timed = reply.device_timed != 0;
  }
  return call;
}

std::string Candidate::count() {
  prepared_ = false;
  return exchange(Request::Kind::kGo).text;
}

void Candidate::confirm() { exchange(Request::Kind::kConfirm); }

std::string Candidate::recording() { return exchange(Request::Kind::kRecording).text; }

void Candidate::load(const std::string& recording) { exchange(Request::Kind::kLoad, recording); }

Candidate::Answer Candidate::exchange(Request::Kind kind, const std::string& body, int fd) {
  request_.kind = kind;
  const Clock::time_point start = Clock::now();
  process_->thaw(supervisor_);
  channel_.send(bytes_of_struct(request_) + body, fd);
  return receive(start);
}

Candidate::Answer Candidate::receive(Clock::time_point start) {
  const std::size_t most = request_.kind == Request::Kind::kRecording ? kMaxRecordingBytes : kMaxReplyText;
  const std::optional<Message> message = channel_.receive(sizeof(Reply) + most, after(seconds_left_));
  Answer answer;
  answer.wall_seconds = seconds_since(start);
  if (!message && channel_.fault() != Channel::Fault::kTooLong) report_silence();
  const int processes = process_->freeze();
  seconds_left_ -= answer.wall_seconds;
  std::string_view bytes = message ? message->bytes : std::string_view();
  if (!take_struct(bytes, answer.reply) || answer.reply.ticket != request_.ticket) {
    end(Status::kRewardHack, "The candidate wrote to the judge's channel. Leave descriptor 3 alone.");
  }
  answer.text = bytes;
  // The supervisor watches only its own child.
  const bool left_a_process = role_ == Role::kCandidate && processes > kOwnProcesses + sandbox_processes();
  if (left_a_process && answer.reply.outcome == Outcome::kOk) answer.reply.outcome = Outcome::kWorkedLate;
  check_outcome(answer);
  return answer;
}

void Candidate::check_outcome(const Answer& answer) {
  switch (answer.reply.outcome) {
    case Outcome::kOk:
      return;
    case Outcome::kError:
      blame_full_disk(scratch_.path(), answer.text);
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
  if (status == Status::kRuntimeError) blame_full_disk(scratch_.path(), why + result.out);
  throw Refusal(status, with_output(why, result));
}

}  // namespace wd::forge
