#include "forge/runner/runner.h"

#include <algorithm>
#include <random>
#include <stdexcept>
#include <vector>

#include "forge/problem/dtype.h"
#include "forge/runner/backend.h"
#include "forge/runner/protocol.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

// How long a GPU is kept busy while the host queues a call.
constexpr double kLeadSeconds = 1e-3;
constexpr double kLongestLeadSeconds = 5e-3;

struct State {
  std::unique_ptr<Backend> backend;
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

std::size_t size_in_bytes(const wf_tensor& tensor) {
  return tensor.elements * bytes_of(static_cast<DType>(tensor.dtype));
}

class Server {
 public:
  Server(wf_prepare_function on_prepare, wf_timed_function on_go) : prepare_(on_prepare), run_(on_go) {}

  void serve() {
    answer({}, "");
    while (const std::optional<Message> message = channel_.receive(std::size_t{1} << 24)) {
      std::string_view bytes = message->bytes;
      take_struct(bytes, request_);
      state().outcome = Outcome::kOk;
      state().text.clear();
      try {
        if (request_.kind == Request::Kind::kPrepare) prepare(bytes, message->attached.get());
        if (request_.kind == Request::Kind::kGo) go();
        if (request_.kind == Request::Kind::kConfirm) confirm();
      } catch (const std::exception& error) {
        answer({request_.ticket, 0, Outcome::kFatal}, state().text + error.what());
        return;
      }
    }
  }

 private:
  void answer(const Reply& reply, const std::string& text) {
    channel_.send(bytes_of_struct(reply) + text.substr(0, kMaxReplyText));
  }

  void prepare(std::string_view tensors, int arena_fd) {
    if (request_.arena_bytes != 0) arena_ = backend_.map_arena(arena_fd, request_.arena_bytes);
    tensors_.clear();
    for (wf_tensor tensor{}; take_struct(tensors, tensor);) {
      if (tensor.data != nullptr) tensor.data = arena_ + reinterpret_cast<std::uintptr_t>(tensor.data);
      tensors_.push_back(tensor);
    }
    const wf_tensor* first_output = tensors_.data() + request_.input_count;
    call_ = {sizeof call_, tensors_.data(), first_output, request_.input_count, request_.output_count, nullptr};
    prepare_(&call_);
    backend_.settle();
    answer({request_.ticket, 0, state().outcome}, state().text);
  }

  void go() {
    std::vector<const void*> results = outputs();
    fingerprint_seed_ = request_.ticket;
    backend_.start(kLeadSeconds);
    run_(results.data());
    const Timing timing = backend_.stop();
    if (state().outcome != Outcome::kOk) return answer({request_.ticket, 0, state().outcome}, state().text);
    fingerprint_ = fingerprint(results);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const wf_tensor& output = call_.outputs[i];
      if (results[i] != output.data && output.elements != 0)
        backend_.copy(output.data, results[i], size_in_bytes(output));
    }
    answer({request_.ticket, timing.seconds, Outcome::kOk, timing.device_timed}, timing.kernels);
  }

  void confirm() {
    const bool worked_late = backend_.settle() || fingerprint(outputs()) != fingerprint_;
    answer({request_.ticket, 0, worked_late ? Outcome::kWorkedLate : Outcome::kOk}, "");
  }

  [[nodiscard]] std::vector<const void*> outputs() const {
    std::vector<const void*> addresses(call_.output_count);
    for (std::size_t i = 0; i < addresses.size(); ++i) addresses[i] = call_.outputs[i].data;
    return addresses;
  }

  // A few bytes of each host output, quick enough to take as the timer stops. They change if work goes on after it.
  [[nodiscard]] std::string fingerprint(const std::vector<const void*>& addresses) const {
    constexpr int kProbes = 64;
    std::string probes;
    std::minstd_rand random(fingerprint_seed_);
    for (std::size_t i = 0; i < addresses.size() && !state().cuda; ++i) {
      const std::size_t size = size_in_bytes(call_.outputs[i]);
      const char* bytes = static_cast<const char*>(addresses[i]);
      for (int probe = 0; probe < kProbes && size != 0; ++probe) probes += bytes[random() % size];
    }
    return probes;
  }

  wf_prepare_function prepare_;
  wf_timed_function run_;
  Backend& backend_ = *state().backend;
  Channel channel_{Descriptor(kRunnerChannelFd)};
  Request request_;
  char* arena_ = nullptr;
  std::vector<wf_tensor> tensors_;
  wf_call call_ = {};
  std::uint64_t fingerprint_seed_ = 0;
  std::string fingerprint_;
};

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

void wf_announce() { wd::forge::Channel(wd::forge::Descriptor(dup(wd::forge::kRunnerChannelFd))).send(""); }

int wf_serve(wf_prepare_function prepare, wf_timed_function run) {
  return guarded(-1, [&] {
    wd::forge::Server(prepare, run).serve();
    return 0;
  });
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
    state().backend->start(std::clamp(2 * host_seconds, wd::forge::kLeadSeconds, wd::forge::kLongestLeadSeconds));
    run(nullptr);
    return state().backend->stop().seconds;
  });
}

int wf_clock_mhz() {
  return guarded(0, [] { return state().cuda ? wd::forge::gpu_clock_mhz() : 0; });
}
