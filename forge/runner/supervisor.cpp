// The runner's parent, which holds none of the candidate's code. Only a parent hears when a process stops or stirs.
#include "forge/runner/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstdio>
#include <tuple>

#include "forge/runner/outputs.h"
#include "forge/runner/stopwatch.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

class Supervisor {
 public:
  Supervisor(bool cuda, char** command) : cuda_(cuda), child_(start(command)) {}

  // Until the judge or the runner hangs up.
  void serve() {
    // The judge reads this process's number off a socket that it made.
    if (!runner_.receive(0) || !judge_.send("", Channel::open().second.get()) || !pass_reply(kMaxReplyText)) return;
    while (const std::optional<Message> message = judge_.receive(sizeof(Request) + kMaxRecordingBytes)) {
      std::string_view body = message->bytes;
      take_struct(body, request_);
      if (request_.kind == Request::Kind::kConfirm) {
        const bool changed = std::exchange(arena_is_ours_, false) && outputs_.have_changed();
        answer(changed || child_.has_stirred() ? Outcome::kWorkedLate : Outcome::kOk);
      } else if (!(request_.kind == Request::Kind::kGo ? go() : pass_on(*message, body))) {
        return;
      }
    }
  }

  int finish() {
    constexpr int kSignalBase = 128;
    kill(0, SIGCONT);  // the judge has stopped the whole group, bubblewrap included
    runner_ = {};
    int status = 0;
    waitpid(child_.pid(), &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : kSignalBase + WTERMSIG(status);
  }

 private:
  TimedChild start(char** command) {
    Descriptor far_end;
    std::tie(runner_, far_end) = Channel::open();
    return TimedChild([&] {
      dup2(far_end.get(), kRunnerChannelFd);
      execv(command[0], command);
      std::perror(command[0]);
    });
  }

  void answer(Outcome outcome, const std::string& text = "") {
    judge_.send(bytes_of_struct(Reply{request_.ticket, 0, outcome}) + text);
  }

  // A message that is too long goes on as an empty one, which the judge refuses.
  std::optional<Message> next_reply(std::size_t most, Clock::time_point deadline = Clock::time_point::max()) {
    std::optional<Message> message = runner_.receive(sizeof(Reply) + most, deadline);
    if (!message && runner_.fault() == Channel::Fault::kTooLong) return Message{};
    return message;
  }

  bool pass_reply(std::size_t most) {
    const std::optional<Message> message = next_reply(most);
    return message && judge_.send(message->bytes);
  }

  bool pass_on(const Message& message, std::string_view body) {
    kill(child_.pid(), SIGCONT);
    if (!runner_.send(message.bytes, message.attached.get())) return false;
    if (request_.kind != Request::Kind::kPrepare) return pass_reply(kMaxRecordingBytes);
    if (!cuda_) outputs_.expect(request_, body, message.attached.get());
    const std::optional<Message> prepared = next_reply(kMaxReplyText);
    if (!prepared) return false;
    std::string_view bytes = prepared->bytes;
    if (Reply reply; take_struct(bytes, reply) && reply.ticket == request_.ticket && reply.outcome == Outcome::kOk) {
      if (!child_.watch_for_stop()) return false;
      stopwatch_.ready();
      if (!cuda_ && request_.returns) outputs_.expect_from(child_.pid(), reply.results);
    }
    return judge_.send(prepared->bytes);
  }

  bool go() {
    if (child_.has_stirred()) {
      answer(Outcome::kWorkedLate);
      return true;
    }
    const double seconds = stopwatch_.time(child_, [&] { outputs_.glimpse(); });
    // On the CPU, a call that went well says nothing: a message would be timed.
    const std::optional<Message> said = next_reply(kMaxReplyText, Clock::now());
    if (!said && child_.has_ended()) return false;
    Reply reply = {request_.ticket};
    std::string_view text = said ? said->bytes : std::string_view();
    if (said && !take_struct(text, reply)) return judge_.send("");
    if (reply.outcome == Outcome::kOk && !outputs_.fetch()) {
      answer(Outcome::kError, "A returned output's memory cannot be read.");
      return true;
    }
    reply.supervised_seconds = seconds;
    arena_is_ours_ = true;
    return judge_.send(bytes_of_struct(reply).append(text));
  }

  bool cuda_;
  Channel judge_{Descriptor(kRunnerChannelFd)};
  Stopwatch stopwatch_;
  Channel runner_;
  TimedChild child_;
  Outputs outputs_;
  Request request_;
  bool arena_is_ours_ = false;  // until the first kConfirm after a call
};

}  // namespace

int supervise(bool cuda, char** command) {
  // The runner shares this user, and must not reach this process's memory or descriptors.
  prctl(PR_SET_DUMPABLE, 0);
  dup2(STDIN_FILENO, kReturnedFd);  // so that nothing else is given that number
  Supervisor supervisor(cuda, command);
  supervisor.serve();
  return supervisor.finish();
}

}  // namespace wd::forge
