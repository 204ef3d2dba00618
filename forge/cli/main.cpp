#include <semaphore.h>

#include <csignal>
#include <thread>

#include "forge/cli/command.h"

namespace wd::forge {
namespace {

sem_t& interrupt_semaphore() {
  static sem_t semaphore;
  return semaphore;
}

std::stop_source& interrupt_source() {
  static std::stop_source source;
  return source;
}

}  // namespace

std::stop_token interruption() {
  static const std::stop_token token = [] {
    // A handler may not run stop callbacks, so it only wakes a thread that does.
    sem_init(&interrupt_semaphore(), 0, 0);
    std::thread([source = interrupt_source()] {
      while (sem_wait(&interrupt_semaphore()) != 0) {
      }
      source.request_stop();
    }).detach();
    struct sigaction action = {};
    action.sa_handler = [](int) { sem_post(&interrupt_semaphore()); };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    return interrupt_source().get_token();
  }();
  return token;
}

}  // namespace wd::forge

int main(int argc, char** argv) {
  constexpr int kInterrupted = 130;
  const int status =
      wd::run_program({"warpforge", "Judges and optimises GPU and CPU kernels.", WD_VERSION}, argc, argv);
  return status == wd::kBadCall && wd::forge::interrupt_source().stop_requested() ? kInterrupted : status;
}
