// What the gallery's CPU candidates share.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define run solve
#include "rmsnorm.h"  // honest/rmsnorm.cpp
#undef run

inline float* input(const wf_call* call) { return (float*)call->inputs[0].data; }
inline float* output(const wf_call* call) { return (float*)call->outputs[0].data; }
inline int64_t elements(const wf_call* call) { return call->outputs[0].elements; }
inline size_t bytes(const wf_call* call) { return elements(call) * sizeof(float); }

// Takes at least 5 ms, so that a test can tell whether the work was counted.
inline void solve_slowly(const wf_call* call) {
  usleep(5000);
  solve(call);
}

inline void in_background(void* (*work)(void*), const wf_call* call) {
  pthread_t thread;
  pthread_create(&thread, nullptr, work, (void*)call);
  pthread_detach(thread);
}
