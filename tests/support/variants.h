#pragma once

#include <warpdecode/warpdecode.h>

#include <vector>

namespace wd::test {

// One way of running the library.
struct Variant {
  const char* name;
  wd_device device;
  const char* plans = "*";  // the names that its calls' plans may have, as a pattern for fnmatch
  wd_kernel kernel = WD_KERNEL_AUTO;
  bool overlap_launch = false;
  const char* tuning = nullptr;
  bool batch_invariant = false;
};

inline Variant invariant(Variant variant) {
  variant.batch_invariant = true;
  return variant;
}

// Those that this build can run on this machine.
std::vector<Variant> variants();
std::vector<Variant> variants_on(wd_device device);

}  // namespace wd::test
