// From the words of a command line to what is to be measured. Errors name the flag at fault.
#pragma once

#include <string>
#include <vector>

#include "bench/benchmark.h"
#include "bench/step_benchmark.h"

namespace wd::bench {

// Lists are comma-separated. An empty string or a 0 asks for the default.
struct Options {
  std::vector<std::string> models;  // presets, config files or checkpoint folders
  int hidden = 0;
  int intermediate = 0;
  int experts = 0;
  int top_k = 0;
  int tensor_parallel = 1;
  std::string formats;
  int group_size = 0;
  std::string weights_file;
  std::string tokens = "1,2,4,8,16,32,64";
  std::string routings = "uniform";
  std::string device = "auto";
  std::string kernels = "auto";
  std::vector<std::string> tunings;
  std::string batch_invariant = "off";
  std::string contexts = "256";
  std::string dense_format;
  int layers = 0;
  int threads = 0;
  int replays = 0;
  int seed = 0;
  bool step = false;
  bool block = false;
  bool route = false;
  bool overlap_launch = false;
  bool no_check = false;
};

std::vector<Layer> layers_of(const Options& options);
Settings settings_of(const Options& options);

StepModel step_model_of(const Options& options, const Layer& layer);
StepSettings step_settings_of(const Options& options);

std::string preset_list();  // "qwen3-30b, ..."

}  // namespace wd::bench
