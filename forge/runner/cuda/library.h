// NVIDIA's libraries are opened at run time, so that one build serves hosts with and without a GPU.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace wd::forge {

template <class Function>
Function* find_function(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) throw std::runtime_error(std::string("NVIDIA's libraries are too old: no ") + name);
  return reinterpret_cast<Function*>(address);
}

// Global, since candidates are linked without it.
void* driver();
// Throws, naming the call.
void check(CUresult result, const char* call);

inline CUdeviceptr device_pointer(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace wd::forge

// NVIDIA's headers rename functions by macro, so the name is expanded before it is quoted.
#define WD_QUOTE(name) #name
#define WD_FUNCTION(library, name) ::wd::forge::find_function<decltype(name)>(library, WD_QUOTE(name))
#define WD_TRY_DRIVER(name, ...) WD_FUNCTION(::wd::forge::driver(), name)(__VA_ARGS__)
#define WD_DRIVER(name, ...) ::wd::forge::check(WD_TRY_DRIVER(name, __VA_ARGS__), #name)
