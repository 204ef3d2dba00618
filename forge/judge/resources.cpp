#include "forge/judge/resources.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <vector>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kListedKernels = 16;

struct Usage {
  std::string name;
  long registers = 0;
  long shared_bytes = 0;
  long stack_bytes = 0;
  long spill_store_bytes = 0;
  long spill_load_bytes = 0;
};

// The number before the words, or 0.
long amount_of(const std::string& line, std::string_view words) {
  const std::size_t end = line.find(words);
  return end == std::string::npos ? 0
                                  : std::strtol(&line[line.find_last_not_of("0123456789", end - 1) + 1], nullptr, 10);
}

std::string describe(const Usage& usage) {
  const std::string spills =
      usage.spill_store_bytes + usage.spill_load_bytes == 0
          ? "no spills"
          : fmt::format("SPILLS {} bytes of stores and {} of loads", usage.spill_store_bytes, usage.spill_load_bytes);
  return fmt::format("{}: {} registers a thread, {}, {} bytes of stack, {} bytes of static shared memory\n",
                     demangle(usage.name), usage.registers, spills, usage.stack_bytes, usage.shared_bytes);
}

}  // namespace

std::string take_resource_usage(std::string& log) {
  constexpr std::string_view kOpening = "Function properties for ";
  std::vector<Usage> kernels;
  std::vector<std::string> rest;
  Usage usage;
  for (const std::string& line : split(log, '\n')) {
    // That one says when tensor-core instructions were serialised, which is worth as much as a spill.
    const bool is_account = line.starts_with("ptxas info") && !contains(line, "Performance Loss");
    if (is_account && contains(line, kOpening)) {
      usage = {line.substr(line.find(kOpening) + kOpening.size())};
    } else if (is_account && contains(line, ": Used ")) {  // only a kernel has this line
      usage.registers = amount_of(line, " registers");
      usage.shared_bytes = amount_of(line, " bytes smem");
      kernels.push_back(usage);
    } else if (line.starts_with("    ") && contains(line, " bytes stack frame, ")) {
      usage.stack_bytes = amount_of(line, " bytes stack frame");
      usage.spill_store_bytes = amount_of(line, " bytes spill stores");
      usage.spill_load_bytes = amount_of(line, " bytes spill loads");
    } else if (!is_account) {
      rest.push_back(line);
    }
  }
  log = join(rest, "\n");
  std::ranges::stable_sort(kernels, std::greater<>(), &Usage::spill_store_bytes);
  kernels.resize(std::min(kernels.size(), kListedKernels));
  std::string text;
  for (const Usage& kernel : kernels) text += describe(kernel);
  const auto loss =
      std::ranges::find_if(rest, [](const std::string& line) { return contains(line, "Performance Loss"); });
  return loss == rest.end() ? text : text + printable(loss->substr(0, 400)) + "\n";
}

std::string demangle(const std::string& name) {
  const std::unique_ptr<char, decltype(&std::free)> plain(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                          &std::free);
  return printable(std::string(plain ? plain.get() : name.c_str()).substr(0, 160));
}

}  // namespace wd::forge
