// The process of a candidate with the plain C entry point.
//   warpforge-runner cpu|cuda LIBRARY FUNCTION
//   warpforge-runner describe
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "forge/runner/protocol.h"
#include "forge/runner/runner.h"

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

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words == std::vector<std::string>{"describe"}) {
    const char* description = wf_describe_gpu();
    return description == nullptr ? complain(wf_error()) : static_cast<int>(std::puts(description) < 0);
  }
  if (words.size() != 3) return complain("only warpforge starts this program");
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
