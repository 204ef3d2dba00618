// A kernel that declares its own parameters, in comments, and so is a template and a working kernel at once:
//
//   constexpr int kTile = 64;  // tune: 32 64 128
//   #define STAGES 3           // tune: 2 3 4
//   TILE = 64                  # tune: 32 64 128
//   // require: kTile * STAGES <= 256
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "forge/problem/solution.h"

namespace wd::forge {

struct Knob {
  std::string name;
  std::vector<std::string> values;  // neighbours in this list are taken to behave alike
};

// For each knob, the index of its value.
using Point = std::vector<int>;

class Tunable {
 public:
  // A comment that does not have the form above is just a comment.
  explicit Tunable(Solution solution);

  [[nodiscard]] const Solution& solution() const { return solution_; }
  [[nodiscard]] const std::vector<Knob>& knobs() const { return knobs_; }
  [[nodiscard]] const Point& origin() const { return origin_; }
  // Equal for kernels that differ only in their knobs' values.
  [[nodiscard]] std::string family() const;

  [[nodiscard]] Solution at(const Point& point) const;
  // Throws wd::Error if a `require:` comment is malformed.
  [[nodiscard]] bool allows(const Point& point) const;

  // "kTile=64 STAGES=3", and back.
  [[nodiscard]] std::string describe(const Point& point) const;
  [[nodiscard]] std::optional<Point> locate(const std::string& description) const;

 private:
  struct Place {
    std::size_t source;
    std::size_t offset;
    std::size_t size;
  };

  void read_line(std::string_view line, std::size_t source, std::size_t offset);
  [[nodiscard]] Solution with(const std::vector<std::string>& values) const;

  Solution solution_;
  std::vector<Knob> knobs_;
  std::vector<Place> places_;
  Point origin_;
  std::vector<std::string> requirements_;
};

}  // namespace wd::forge
