// What `warpdecode inspect` finds out about a checkpoint.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/model.h"

namespace wd::cli {

// The weights that one token reads in one layer, scales and biases included.
struct TokenBytes {
  int64_t experts = 0;
  int64_t shared = 0;
  int64_t router = 0;

  [[nodiscard]] int64_t total() const { return experts + shared + router; }
};

// MoE layers with the same sizes and formats, and with or without a router alike.
struct LayerGroup {
  std::vector<checkpoint::MoeLayer> layers;
  TokenBytes bytes;
  std::vector<std::string> notices;  // of the first that has any
};

struct Survey {
  checkpoint::Model model;
  std::vector<LayerGroup> groups;
  std::vector<checkpoint::MoeLayer> checked;  // the layers whose tensors are there; the rest follow the config
};

// Reads no weights. Throws where `run` would refuse a layer that is there. An absent layer whose format the config does
// not give is in no group.
Survey survey(const std::filesystem::path& path);

}  // namespace wd::cli
