// What each quantiser's config says of one module's weights. The tensors decide; this settles what they leave open.
#pragma once

#include <cstdint>
#include <string>

#include "checkpoint/config.h"
#include "checkpoint/model.h"

namespace wd::checkpoint {

// The weights under one scale.
struct ScaleBlock {
  int64_t rows = 0;
  int64_t columns = 0;
};

struct Declared {
  Quantization quantization;  // the format, or the one most like it
  int bits = 4;               // of packed integers
  ScaleBlock odd_block;       // if not 0, a block that no format has
  std::string obstacle;       // if not empty, what no kernel takes
  std::string doubt;          // if not empty, what in the config is not understood
};

// GPTQ's first layout stores each zero point less one.
enum class GptqZeros : uint8_t { kUnknown, kLessOne, kPlain };

// Quark packs INT4 as AWQ does, under other names.
enum class QuarkIntegers : uint8_t { kNone, kSigned, kUnsigned };

constexpr const char* kReordered = "weights reordered by activation";
constexpr const char* kE5m2Codes = "E5M2 codes";
std::string integers_of(int bits);
std::string blocks_of(ScaleBlock block);

std::string lower_case(std::string text);

Declared declared_as(wd_format format);

// Each throws an Error of kind kUnsupported for what it does not understand.
Declared declared_by_fp8(const Config& config);
Declared declared_by_modelopt(const Config& algorithm, const Config& group_size);
Declared declared_by_compressed_tensors(const Config& weights);
Declared declared_by_quark(const Config& weights);

// GPTQ's, AWQ's and AutoRound's keys. `changes` holds what one module does differently.
Declared declared_by_gptq(const Config& config, const Config& changes, bool may_be_symmetric);

}  // namespace wd::checkpoint
