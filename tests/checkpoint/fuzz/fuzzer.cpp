#include <cstddef>
#include <cstdint>

#include "../readers.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  wd::checkpoint::read_in_every_way({reinterpret_cast<const char*>(data), size});
  return 0;
}
