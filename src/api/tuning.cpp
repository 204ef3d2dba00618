// Which tuning table is in use.
#include "api/tuning.h"

#include <warpdecode/warpdecode.h>

#include <atomic>
#include <cstdlib>
#include <exception>

#include "api/status.h"
#include "api/tuning_file.h"
#include "base/error.h"

namespace wd {
namespace {

constexpr const char* kBuiltInTable =
#include "tuning_table.inc"
    ;

void load(const char* path) {
  TuningTable table = path == nullptr ? TuningTable{} : read_tuning_table(path);
  const TuningTable built_in = parse_tuning_table(kBuiltInTable, "the built-in tuning table");
  table.insert(table.end(), built_in.begin(), built_in.end());
  use_tuning_table(std::move(table));
}

// With the library, and not in its first call, since a call neither allocates nor reads files.
std::exception_ptr load_at_start() noexcept {
  try {
    const char* path = std::getenv("WD_TUNING_TABLE");  // NOLINT(concurrency-mt-unsafe)
    load(path == nullptr || *path == '\0' ? nullptr : path);
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

const std::exception_ptr kFaultAtStart = load_at_start();
std::atomic<bool> loaded_since{false};

}  // namespace

void require_tuning_table() {
  if (!kFaultAtStart || loaded_since) return;
  try {
    std::rethrow_exception(kFaultAtStart);
  } catch (const Error& error) {
    fail(error.kind(), "WD_TUNING_TABLE: {}", error.what());
  }
}

}  // namespace wd

wd_status wd_load_tuning_table(const char* path) {
  return wd::guarded([&] {
    wd::load(path);
    wd::loaded_since = true;
  });
}
