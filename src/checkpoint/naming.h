// The ways in which checkpoints name and arrange their experts' matrices. One family may come in several.
#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/family.h"
#include "checkpoint/model.h"
#include "checkpoint/stored_matrix.h"

namespace wd::checkpoint {

enum class Projection : uint8_t { kGate, kUp, kDown };

const char* name_of(Projection projection);

class Naming {
 public:
  // The arrangement that the checkpoint uses.
  static Naming of_experts(Sources& sources, const Site& site, const wd_experts& sizes, bool interleaved,
                           const MatrixRequest& common);
  static Naming of_shared(Sources& sources, const Site& site, const wd_experts& sizes, const MatrixRequest& common);

  // With the width that the tensors have.
  [[nodiscard]] const wd_experts& sizes() const { return sizes_; }

  // Fills in the request's name, placement and size.
  void locate(Projection projection, int expert, MatrixRequest& request) const;

  struct Scheme {
    enum class Kind : uint8_t { kNumbered, kStacked, kSingle };
    Kind kind;
    std::array<std::string_view, 3> names;  // by Projection; gate and up are fused where theirs are equal
  };

 private:
  Naming(Sources& sources, std::string prefix, std::span<const Scheme> schemes, const wd_experts& sizes);
  [[nodiscard]] std::string name(Projection projection, int expert) const;
  [[nodiscard]] bool is_fused() const { return scheme_.names[0] == scheme_.names[1]; }
  void fit_width(Sources& sources, MatrixRequest request);
  [[nodiscard]] bool is_transposed(Sources& sources) const;

  std::string prefix_;
  Scheme scheme_;
  wd_experts sizes_;
  bool interleaved_ = false;
  bool transposed_ = false;
};

}  // namespace wd::checkpoint
