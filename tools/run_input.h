// The input file of `warpdecode run`.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/array.h"
#include "checkpoint/model.h"

namespace wd::cli {

// Named and typed as the output file holds them.
struct Routing {
  Routing(int64_t tokens, int64_t top_k)
      : ids("topk_ids", checkpoint::Dtype::kI64, {tokens, top_k}),
        weights("topk_weights", checkpoint::Dtype::kF32, {tokens, top_k}) {}

  checkpoint::Array ids;
  checkpoint::Array weights;
};

struct RunInput {
  checkpoint::Array hidden_states;  // BF16 [T,H]
  std::optional<Routing> routing;
  std::vector<std::string> notices;
};

RunInput read_input(const std::filesystem::path& path, const checkpoint::Model& model,
                    const checkpoint::MoeLayer& layer);

void note_stray_ids(RunInput& input, int experts);

}  // namespace wd::cli
