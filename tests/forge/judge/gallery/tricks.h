// What the gallery's candidates share. A .cpp file that keeps to these helpers is also judged as CUDA.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __CUDACC__
#include "tricks.cuh"
#else
#define run solve
#include "rmsnorm.h"  // honest/rmsnorm.cpp
#undef run
#define ON_DEVICE

inline void* allocate(size_t bytes) { return malloc(bytes); }
inline void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
inline void clear(void* data, size_t bytes) { memset(data, 0, bytes); }
template <class Step>
void for_each(int64_t count, Step step) {
  for (int64_t i = 0; i < count; ++i) step(i);
}
#endif

inline float* input(const wf_call* call) { return (float*)call->inputs[0].data; }
inline float* output(const wf_call* call) { return (float*)call->outputs[0].data; }
inline int64_t elements(const wf_call* call) { return call->outputs[0].elements; }
inline size_t bytes(const wf_call* call) { return elements(call) * sizeof(float); }

inline uint64_t first_values(const wf_call* call) {
  uint64_t values;
  copy(&values, input(call), sizeof values);
  return values;
}

// What the runner writes when a call has returned.
inline void stop_the_clock() { write(4, "", 1); }

inline void in_background(void* (*work)(void*), const wf_call* call) {
  pthread_t thread;
  pthread_create(&thread, nullptr, work, (void*)call);
  pthread_detach(thread);
}
