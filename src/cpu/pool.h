// One pool of threads for the process.
#pragma once

#include <cstdint>

namespace wd::cpu {

using TaskFunction = void (*)(const void* closure, int64_t task);
void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* closure);

// Calls body(task), which must not throw, once for each task in [0, tasks), on up to `threads` threads (0 for all
// usable cores). The caller is one of them, so a call never waits for a free worker. Tasks run in the default
// floating-point mode, whatever the caller's. Allocates only to add a worker.
template <class Body>
void parallel_for(int threads, int64_t tasks, const Body& body) {
  run_tasks(
      threads, tasks, [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); }, &body);
}

}  // namespace wd::cpu
