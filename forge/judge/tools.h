// Finds what the judge runs. Each is looked for once, and throws wd::Error, saying what to install, if it is missing.
#pragma once

#include <string>
#include <vector>

#include "forge/system/installation.h"

namespace wd::forge {

struct Python {
  fs::path executable;
  std::vector<fs::path> folders;  // all that it needs to run
  std::vector<fs::path> includes;
  std::vector<fs::path> libraries;
  std::vector<fs::path> cupti;
  std::vector<fs::path> cute_runtime;  // what CuTe DSL's exported objects link with
  std::vector<fs::path> tvm_ffi;       // that package's folder
  std::string abi;                     // a torch extension loads only where this is equal
  bool cuda = false;
};

// The first with torch of: $WARPFORGE_PYTHON, .deps/python above this program or its source, python3, python.
const Python& find_python();

struct Compiler {
  fs::path program;
  fs::path root;  // of its installation
  std::string version;
};

const Compiler& find_cxx();   // $CXX, g++ or c++
const Compiler& find_nvcc();  // in $CUDA_HOME, on the PATH or in /usr/local/cuda

// Each is empty if there is none.
fs::path find_cuda_root();
fs::path find_cupti();

}  // namespace wd::forge
