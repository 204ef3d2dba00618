// The library that every runner process loads. native.py declares the same functions for Python.
// One that fails returns -1 or NULL, and wf_error says why.
#pragma once

#include <cstddef>

#include "forge/runner/warpforge.h"

#pragma GCC visibility push(default)
extern "C" {

// Called before the inputs exist. `call` stays valid until the next time.
using wf_prepare_function = void (*)(const wf_call* call);
// The timed call. A candidate that returns its outputs writes their addresses to `results`.
using wf_timed_function = void (*)(const void** results);

const char* wf_error();
const char* wf_describe_gpu();
int wf_open(int cuda);

// For a candidate's process. Faults before wf_announce are the host's; those after it, the candidate's.
void wf_announce();
// wf_serve answers the judge until it hangs up; the two functions fail by wf_report.
int wf_serve(wf_prepare_function prepare, wf_timed_function run);
void wf_report(int outcome, const char* text);

// For the process that replays a candidate's launches.
int wf_serve_replays();

// For the reference's process.
void* wf_create_arena(std::size_t bytes, int* fd);
void wf_evict(const void* data, std::size_t bytes);
// `host_seconds` is how long the host is expected to take over queueing it.
double wf_time(wf_timed_function run, double host_seconds);
int wf_clock_mhz();
// Keeps the GPU for a few milliseconds. Returns the longest that it was taken away meanwhile, in seconds.
double wf_probe_card();
}
#pragma GCC visibility pop
