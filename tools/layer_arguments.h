// How the commands that make up their own weights name a layer.
#pragma once

#include "bench/options.h"
#include "command/command.h"
#include "format/formats.h"

namespace wd {

inline void declare_layer(Arguments& arguments, bench::Options& options) {
  arguments.add_optional("MODEL", options.models,
                         "Config files, checkpoint folders or presets (default: the first): " + bench::preset_list());
  arguments.add("--hidden", options.hidden, "With the next three, the sizes of a SwiGLU layer");
  arguments.add("--intermediate", options.intermediate, "Neurons in an expert");
  arguments.add("--experts", options.experts, "Experts in the layer");
  arguments.add("--top-k", options.top_k, "Experts for each token");
  arguments.add("--tensor-parallel", options.tensor_parallel, "Time one of this many slices of each expert");
  arguments.add("--format", options.formats, "A list of " + format_names() + "; or all (default: the model's own)");
  arguments.add("--group-size", options.group_size, "Weights under one INT4 scale");
  arguments.add("--weights", options.weights_file, "A file of raw BF16 that bf16-packed repeats (default: Gaussian)");
}

}  // namespace wd
