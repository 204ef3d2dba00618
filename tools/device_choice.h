#pragma once

#include <warpdecode/warpdecode.h>

#include <iostream>
#include <string>

#include "base/error.h"

namespace wd {

// For --device auto, cpu or cuda. Taking the CPU needs a word only where a GPU's driver is in the way.
inline wd_device device_named(const std::string& name) {
  require(name == "auto" || name == "cpu" || name == "cuda", "--device is '{}'; it takes auto, cpu or cuda", name);
  if (name == "cpu") return WD_DEVICE_CPU;
  const wd_status status = wd_check_cuda();
  if (status == WD_OK) return WD_DEVICE_CUDA;
  require(name == "auto", "--device is cuda, but {}", wd_last_error());
  if (status == WD_DEVICE_ERROR) std::cerr << "warpdecode: running on the CPU, since " << wd_last_error() << "\n";
  return WD_DEVICE_CPU;
}

}  // namespace wd
