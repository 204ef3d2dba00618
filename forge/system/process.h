// Child processes that can always be ended: each leads its own process group, and dies with this program.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "forge/system/files.h"
#include "forge/system/filter.h"

namespace wd::forge {

using Environment = std::map<std::string, std::string>;

// All of this process's variables, secrets included.
Environment current_environment();
std::string variable(const std::string& name);                       // empty if it is not set
Environment variables_named(const std::vector<std::string>& names);  // those that are set

// The executable that a shell would run for this name.
std::optional<fs::path> find_program(const std::string& name);

struct ProcessSpec {
  std::vector<std::string> argv;  // argv[0] is looked up on this process's PATH; no shell is involved
  fs::path directory;             // empty: this process's
  Environment environment = current_environment();
  std::string input;                          // standard input
  double timeout_seconds = 0;                 // this and the limits below: 0 for none
  std::uint64_t max_memory_bytes = 0;         // resident, over the whole group
  std::uint64_t max_output_bytes = 0;         // stdout and stderr together
  std::uint64_t max_file_bytes = 0;           // for each file written
  int max_processes = 0;                      // in the group
  std::size_t kept_output_bytes = 64U << 10;  // of each stream; the middle of a longer one is dropped
  bool merge_output = false;                  // stderr joins stdout
  Filter filter = Filter::kNone;
  int channel_fd = -1;   // becomes the child's descriptor 3
  std::stop_token stop;  // ends the process when stop is requested
};

enum class Ending : std::uint8_t {
  kExited,
  kSignalled,
  kTimedOut,
  kOverMemory,
  kOverOutput,
  kOverProcesses,
  kCancelled
};

struct ProcessResult {
  Ending ending = Ending::kExited;
  int code = 0;  // the exit status or the signal
  std::string out;
  std::string err;

  [[nodiscard]] bool ok() const { return ending == Ending::kExited && code == 0; }
  // Completes "the program ...": "exited with status 3", "ran out of time".
  [[nodiscard]] std::string describe() const;
};

class Process {
 public:
  // Throws if the program cannot be started.
  explicit Process(ProcessSpec spec);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Stops the whole group. Returns, once it has stopped, how many processes it has.
  int freeze();
  // Continues one process of the group.
  void thaw(pid_t member);

  // Both return once nothing in the group is left running. kill() first waits up to `grace_seconds` for an exit.
  const ProcessResult& wait();
  const ProcessResult& kill(double grace_seconds = 0);

 private:
  class Monitor;
  std::unique_ptr<Monitor> monitor_;
};

ProcessResult run_process(ProcessSpec spec);

}  // namespace wd::forge
