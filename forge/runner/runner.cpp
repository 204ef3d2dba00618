#include "forge/runner/runner.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "forge/runner/backend.h"
#include "forge/runner/protocol.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

// How long a GPU is kept busy while the host queues a call.
constexpr double kLeadSeconds = 1e-3;
constexpr double kLongestLeadSeconds = 5e-3;
constexpr double kSecondsToQueueAStep = 10e-6;

struct State {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Recorder> recorder;  // in a GPU candidate's process
  bool cuda = false;
  Outcome outcome = Outcome::kOk;
  std::string text;
};

State& state() {
  static State instance;
  return instance;
}

template <class Result, class Function>
Result guarded(Result on_failure, Function function) {
  try {
    return function();
  } catch (const std::exception& error) {
    state().text = error.what();
    return on_failure;
  }
}

double lead_for(double host_seconds) { return std::clamp(host_seconds, kLeadSeconds, kLongestLeadSeconds); }

// With no functions, it replays what it is given.
class Server {
 public:
  Server(wf_prepare_function on_prepare, wf_timed_function on_go) : prepare_(on_prepare), run_(on_go) {}

  void serve() {
    answer(Outcome::kOk, "");
    while (const std::optional<Message> message = channel_.receive(sizeof(Request) + kMaxRecordingBytes)) {
      std::string_view body = message->bytes;
      take_struct(body, request_);
      state().outcome = Outcome::kOk;
      state().text.clear();
      try {
        if (request_.kind == Request::Kind::kRecording) send_recording();
        if (request_.kind == Request::Kind::kLoad) load(body);
        if (request_.kind == Request::Kind::kPrepare && prepare(body, message->attached.get())) call();
      } catch (const std::exception& error) {
        answer(Outcome::kFatal, state().text + error.what());
        return;
      }
    }
  }

 private:
  void answer(Outcome outcome, const std::string& text, const Timing& timing = {}) {
    const Reply reply = {request_.ticket, timing.seconds, outcome, timing.device_timed,
                         reinterpret_cast<std::uintptr_t>(results_.data())};
    channel_.send(bytes_of_struct(reply) + text.substr(0, kMaxReplyText));
  }

  void send_recording() {
    try {
      channel_.send(bytes_of_struct(Reply{request_.ticket}) + state().recorder->recording());
    } catch (const std::runtime_error& objection) {
      answer(Outcome::kError, objection.what());
    }
  }

  void load(std::string_view recording) {
    replay_.reset();
    replay_ = make_replay(recording);
    answer(Outcome::kOk, "");
  }

  bool prepare(std::string_view tensors, int arena_fd) {
    if (request_.arena_bytes != 0) arena_ = {backend_.map_arena(arena_fd, request_.arena_bytes), request_.arena_bytes};
    tensors_.clear();
    for (wf_tensor tensor{}; take_struct(tensors, tensor);) {
      if (tensor.data != nullptr) tensor.data = arena_.data() + reinterpret_cast<std::uintptr_t>(tensor.data);
      tensors_.push_back(tensor);
    }
    const wf_tensor* first_output = tensors_.data() + request_.input_count;
    call_ = {sizeof call_, tensors_.data(), first_output, request_.input_count, request_.output_count, nullptr};
    results_.assign(request_.output_count, nullptr);
    replay_ ? replay_->rewind(arena_.data()) : prepare_(&call_);
    if (request_.records) state().recorder->begin(arena_);
    backend_.settle();
    answer(state().outcome, state().text);
    return state().outcome == Outcome::kOk;
  }

  void call() {
    await_go();
    if (request_.counts) {
      count();
    } else if (state().cuda || request_.times_itself) {
      call_and_report();
    } else {
      run_(results_.data());
      if (state().outcome != Outcome::kOk) answer(state().outcome, state().text);
    }
    signal_return();
  }

  void count() {
    const auto reset = [&] {
      replay_->rewind(arena_.data());
      backend_.start(kLeadSeconds);
      backend_.settle();
    };
    std::string counters;
    try {
      counters = read_counters(reset, [&] { replay_->launch(results_); });
    } catch (const std::runtime_error& cause) {
      counters = std::string("no counters, since ") + cause.what();
    }
    answer(Outcome::kOk, replay_->usage() + "; " + counters);
  }

  void call_and_report() {
    const double queueing_seconds = replay_ ? kSecondsToQueueAStep * static_cast<double>(replay_->steps()) : 0;
    backend_.start(request_.times_itself ? lead_for(queueing_seconds) : 0);
    replay_ ? replay_->launch(results_) : run_(results_.data());
    if (request_.records) state().recorder->end(results_);
    const Timing timing = backend_.stop();
    if (state().outcome != Outcome::kOk) return answer(state().outcome, state().text);
    // On the CPU the supervisor fetches them.
    for (std::size_t i = 0; i < results_.size() && state().cuda; ++i) {
      const wf_tensor& output = call_.outputs[i];
      if (results_[i] != nullptr && output.elements != 0)
        backend_.copy(output.data, results_[i], size_in_bytes(output));
    }
    answer(Outcome::kOk, timing.kernels, timing);
  }

  wf_prepare_function prepare_;
  wf_timed_function run_;
  std::unique_ptr<Replay> replay_;
  Backend& backend_ = *state().backend;
  Channel channel_{Descriptor(dup(kRunnerChannelFd))};
  Request request_;
  std::span<char> arena_;
  std::vector<wf_tensor> tensors_;
  wf_call call_ = {};
  std::vector<const void*> results_;
};

void announce() { Channel(Descriptor(dup(kRunnerChannelFd))).send(""); }

}  // namespace
}  // namespace wd::forge

using wd::forge::guarded;
using wd::forge::state;

const char* wf_error() { return state().text.c_str(); }

const char* wf_describe_gpu() {
  return guarded<const char*>(nullptr, [] { return (state().text = wd::forge::describe_gpu()).c_str(); });
}

int wf_open(int cuda) {
  return guarded(-1, [&] {
    state().cuda = cuda != 0;
    state().backend = state().cuda ? wd::forge::make_cuda_backend() : wd::forge::make_cpu_backend();
    return 0;
  });
}

void wf_announce() {
  if (state().cuda) state().recorder = wd::forge::make_recorder();
  wd::forge::announce();
}

int wf_serve(wf_prepare_function prepare, wf_timed_function run) {
  return guarded(-1, [&] {
    wd::forge::Server(prepare, run).serve();
    return 0;
  });
}

int wf_serve_replays() {
  wd::forge::announce();
  return wf_serve(nullptr, nullptr);
}

void wf_report(int outcome, const char* text) {
  state().outcome = static_cast<wd::forge::Outcome>(outcome);
  state().text = text;
}

void* wf_create_arena(std::size_t bytes, int* fd) {
  return guarded<void*>(nullptr, [&] {
    wd::forge::Descriptor arena = state().backend->create_arena(bytes);
    void* address = state().backend->map_arena(arena.get(), bytes);
    *fd = arena.release();
    return address;
  });
}

void wf_evict(const void* data, std::size_t bytes) {
  if (!state().cuda) wd::forge::evict(data, bytes);
}

double wf_time(wf_timed_function run, double host_seconds) {
  return guarded(-1.0, [&] {
    state().backend->settle();
    state().backend->start(wd::forge::lead_for(2 * host_seconds));
    run(nullptr);
    return state().backend->stop().seconds;
  });
}

int wf_clock_mhz() {
  return guarded(0, [] { return state().cuda ? wd::forge::gpu_clock_mhz() : 0; });
}

double wf_probe_card() {
  return guarded(-1.0, [] { return wd::forge::longest_preemption(wd::forge::kCardProbeSeconds); });
}
