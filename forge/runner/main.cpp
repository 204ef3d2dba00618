// The processes that the judge starts.
//   warpforge-runner cpu|cuda LIBRARY FUNCTION             a candidate with the plain C entry point
//   warpforge-runner replay                                a candidate's recorded launches
//   warpforge-runner supervise cpu|cuda COMMAND...         the parent of either, or of candidate.py
//   warpforge-runner landlock [read|write PATH]... -- COMMAND...
//   warpforge-runner describe
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "forge/runner/landlock.h"
#include "forge/runner/protocol.h"
#include "forge/runner/runner.h"
#include "forge/runner/supervisor.h"

namespace {

constexpr int kError = static_cast<int>(wd::forge::Outcome::kError);

struct Candidate {
  void (*entry)(const wf_call*) = nullptr;
  const char* (*launch_error)() = nullptr;  // the compiler adds this to CUDA candidates
  const wf_call* call = nullptr;
};

Candidate& candidate() {
  static Candidate instance;
  return instance;
}

void prepare(const wf_call* call) { candidate().call = call; }

void run(const void** /*results*/) {
  try {
    candidate().entry(candidate().call);
  } catch (const std::exception& error) {
    wf_report(kError, (std::string("The call threw: ") + error.what()).c_str());
  }
  const char* error = candidate().launch_error != nullptr ? candidate().launch_error() : nullptr;
  if (error != nullptr) wf_report(kError, (std::string("A CUDA call or launch failed: ") + error + ". ").c_str());
}

int complain(const std::string& text) {
  std::fprintf(stderr, "%s\n", text.c_str());
  return EXIT_FAILURE;
}

int run_candidate(const std::vector<std::string>& words) {
  // So that what a candidate prints survives its crash.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (wf_open(static_cast<int>(words[0] == "cuda")) != 0) return complain(wf_error());
  wf_announce();
  void* library = dlopen(words[1].c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return complain(dlerror());  // NOLINT(concurrency-mt-unsafe): one thread
  candidate().entry = reinterpret_cast<decltype(Candidate::entry)>(dlsym(library, words[2].c_str()));
  candidate().launch_error = reinterpret_cast<decltype(Candidate::launch_error)>(dlsym(library, "wf_launch_error"));
  if (candidate().entry == nullptr) {
    return complain("There is no entry point. Define: extern \"C\" void " + words[2] + "(const wf_call* call)");
  }
  return wf_serve(prepare, run) == 0 ? EXIT_SUCCESS : complain(wf_error());
}

int run_in_landlock(char** first, char** last) {
  char** end_of_rules = std::find(first, last, std::string_view("--"));
  if (last - end_of_rules < 2) return complain("there is no command to confine");
  wd::forge::enter_landlock({first, end_of_rules});
  execvp(end_of_rules[1], end_of_rules + 1);
  std::perror(end_of_rules[1]);
  return EXIT_FAILURE;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  const std::string mode = words.empty() ? "" : words[0];
  if (mode == "describe") {
    const char* description = wf_describe_gpu();
    return description == nullptr ? complain(wf_error()) : static_cast<int>(std::puts(description) < 0);
  }
  if (mode == "replay") return wf_open(1) == 0 && wf_serve_replays() == 0 ? EXIT_SUCCESS : complain(wf_error());
  if (mode == "landlock") return run_in_landlock(argv + 2, argv + argc);
  if (mode == "supervise" && words.size() > 2) return wd::forge::supervise(words[1] == "cuda", argv + 3);
  return words.size() == 3 ? run_candidate(words) : complain("only warpforge starts this program");
} catch (const std::exception& error) {
  kill(0, SIGCONT);  // a stopped bubblewrap would not pass the exit on
  return complain(error.what());
}
