#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/numbers.h"
#include "format/formats.h"

namespace wd::checkpoint {
namespace {

template <class... Texts>
constexpr auto endings(Texts... texts) {
  return std::array{std::string_view(texts)...};
}

// Endings with a dot belong to a Linear module. The others follow the name of a fused parameter.
constexpr auto kCodeEndings = endings(".weight", ".weight_packed", ".qweight", "", "_blocks");
constexpr auto kScaleEndings = endings(".weight_scale_inv", ".weight_scale", ".scale", ".scales", "_scale_inv",
                                       "_weight_scale", "_scales", "_scale");
constexpr auto kMultiplierEndings = endings(".weight_scale_2", "_weight_scale_2");
constexpr auto kDivisorEndings = endings(".weight_global_scale");
constexpr auto kZeroPointEndings = endings(".weight_zero_point");
constexpr auto kQzerosEndings = endings(".qzeros");
constexpr auto kShapeEndings = endings(".weight_shape");
constexpr auto kGroupIndexEndings = endings(".g_idx", ".weight_g_idx");
constexpr auto kBiasEndings = endings(".bias", "_bias");
// Activations are never quantised here, so their scales have no use.
constexpr auto kIgnoredEndings =
    endings(".input_scale", "_input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale",
            "_activation_scale", ".output_scale", ".output_zero_point", ".weight_shape");

constexpr int kCodesInWord = 8;

bool is_bytes(Dtype dtype) { return dtype == Dtype::kU8 || dtype == Dtype::kI8; }
bool is_exponent(Dtype dtype) { return dtype == Dtype::kU8 || dtype == Dtype::kE8M0; }

int64_t words_for(int64_t values, int bits) { return ceil_div<int64_t>(values * bits, 32); }

bool is_quark(const Tensor& codes, const MatrixRequest& request) {
  return request.quark_integers != QuarkIntegers::kNone && codes.name.ends_with(".weight");
}

class MatrixFinder {
 public:
  MatrixFinder(Sources& sources, const MatrixRequest& request)
      : sources_(sources), request_(request), placement_(request.placement) {}

  StoredMatrix find() && {
    const Tensor& codes = need_codes();
    matrix_.name = request_.name;
    matrix_.rows = rows();
    matrix_.columns = columns();
    if (is_float(codes.dtype)) {
      matrix_.pieces[kWeights] = {view_of(codes, placement_, rows(), columns()), Dtype::kBF16};
    } else if (codes.dtype == Dtype::kE4M3 || codes.dtype == Dtype::kE5M2) {
      if (codes.dtype == Dtype::kE5M2) matrix_.obstacle = kE5m2Codes;
      add_bytes(codes, codes.dtype == Dtype::kE4M3 ? Code::kE4M3 : Code::kE5M2);
    } else if (codes.dtype == Dtype::kI8 && placement_.view(codes, rows(), columns())) {
      add_int8(codes);
    } else if (is_bytes(codes.dtype)) {
      add_codes(codes, Code::kE2M1, 4, columns() / 2);
      add_scales({{WD_FORMAT_MXFP4}, {WD_FORMAT_NVFP4}});
      if (matrix_.quantization.format == WD_FORMAT_NVFP4) add_global_scale();
    } else if (codes.dtype == Dtype::kI32) {
      add_integers(codes);
    } else {
      fail(ErrorKind::kUnsupported, "{}; no supported format has weights of that type", codes.description());
    }
    if (matrix_.code != Code::kFloat) ignore_unused_zero_points();
    add_bias();
    sources_.ignore(request_.name, kIgnoredEndings);
    return std::move(matrix_);
  }

 private:
  [[nodiscard]] int64_t rows() const { return request_.rows; }
  [[nodiscard]] int64_t columns() const { return request_.columns; }

  // Where none is there, the error gives the name that this kind of checkpoint would use.
  const Tensor& need_codes() {
    if (const Tensor* codes = sources_.take(request_.name, kCodeEndings)) return *codes;
    const bool is_module = placement_.experts == 0 || request_.name.ends_with("_linear");
    std::string_view ending = is_module ? ".weight" : "";
    if (sources_.peek(request_.name, kQzerosEndings) != nullptr) ending = ".qweight";
    if (sources_.peek(request_.name, endings("_scales")) != nullptr) ending = "_blocks";
    if (sources_.peek(request_.name, endings(".weight_shape", ".weight_global_scale")) != nullptr) {
      ending = ".weight_packed";
    }
    return sources_.need(request_.name, std::array{ending});
  }

  const Tensor& need_scales() {
    if (const Tensor* scales = sources_.take(request_.name, kScaleEndings)) return *scales;
    fail(ErrorKind::kBadFile, "{}: the scales of {} are missing (weight_scale_inv, weight_scale or scales)",
         sources_.checkpoint().folder().string(), request_.name);
  }

  static View view_of(const Tensor& tensor, const Placement& placement, int64_t height, int64_t width) {
    if (const std::optional<View> view = placement.view(tensor, height, width)) return *view;
    Shape needed = placement.stored_shape(height, width);
    if (width == 1) needed.erase(needed.end() - (placement.transposed ? 2 : 1));
    fail(ErrorKind::kBadFile, "{}; its block needs {}", tensor.description(), to_text(needed));
  }

  static Piece words_of(const Tensor& tensor, const Placement& placement, int64_t height, int64_t width) {
    if (tensor.dtype != Dtype::kI32) fail(ErrorKind::kUnsupported, "{}; it must be I32", tensor.description());
    return {view_of(tensor, placement, height, width), Dtype::kI32};
  }

  static void require_float(const Tensor& tensor) {
    if (!is_float(tensor.dtype)) fail(ErrorKind::kUnsupported, "{}; it must be BF16, F16 or F32", tensor.description());
  }

  void add_codes(const Tensor& codes, Code code, int bits, int64_t width) {
    matrix_.pieces[kWeights] = {view_of(codes, placement_, rows(), width), codes.dtype};
    matrix_.code = code;
    matrix_.bits = bits;
  }

  void add_bytes(const Tensor& codes, Code code) {
    add_codes(codes, code, 8, columns());
    add_scales({{WD_FORMAT_FP8_BLOCK}, {WD_FORMAT_MXFP8}, {WD_FORMAT_FP8_CHANNEL}, {WD_FORMAT_FP8_TENSOR}});
  }

  void add_int8(const Tensor& codes) {
    matrix_.obstacle = integers_of(8);
    add_codes(codes, Code::kInt8, 8, columns());
    std::vector<Quantization> candidates = group_candidates(WD_FORMAT_INT4);
    candidates.insert(candidates.end(), {{WD_FORMAT_FP8_BLOCK}, {WD_FORMAT_FP8_TENSOR}});
    add_scales(candidates);
    const Tensor* zeros = sources_.take(request_.name, kZeroPointEndings);
    if (zeros == nullptr) return;
    const std::optional<View> view = grid_of(*zeros, matrix_.block);
    if (zeros->dtype != Dtype::kI8 || !view) {
      fail(ErrorKind::kUnsupported, "{}; it must be I8, with one for each scale", zeros->description());
    }
    matrix_.pieces[kZeroPoints] = {*view, Dtype::kI8};
  }

  // Fused block scales are the gate's grid and then the up's. One grid over both may have the very same shape.
  [[nodiscard]] bool splits_into_parts(int64_t block_rows) const {
    if (placement_.parts == 1 || block_rows == 1 || block_rows == kWholeAxis) return true;
    const bool unlike_one_grid = ceil_div(2 * rows(), block_rows) != 2 * ceil_div(rows(), block_rows);
    return !placement_.interleaved && (rows() % block_rows == 0 || unlike_one_grid);
  }

  [[nodiscard]] std::optional<View> grid_of(const Tensor& tensor, ScaleBlock block) const {
    if (!splits_into_parts(block.rows)) return std::nullopt;
    if (block.rows == kWholeAxis) return placement_.scalar(tensor);
    return placement_.view(tensor, ceil_div(rows(), block.rows), ceil_div(columns(), block.columns));
  }

  bool take_scales(const Tensor& scales, ScaleBlock block) {
    const std::optional<View> view = grid_of(scales, block);
    if (!view) return false;
    matrix_.block = block;
    matrix_.pieces[kScales] = {*view, scales.dtype};
    return true;
  }

  bool take_scales(const Tensor& scales, const Quantization& quantization) {
    const FormatInfo& format = format_info(quantization.format);
    bool type_fits = is_float(scales.dtype) || (format.bits == 8 && is_exponent(scales.dtype));
    if (format.scale_dtype == WD_E8M0) type_fits = is_exponent(scales.dtype);
    if (format.scale_dtype == WD_E4M3) type_fits = scales.dtype == Dtype::kE4M3;
    matrix_.quantization = quantization;
    return type_fits && take_scales(scales, {format.block_rows, block_columns(format, quantization.group_size)});
  }

  // For a block that no format has. Bytes are taken for E2M1 only on the evidence of its own scales.
  bool take_odd_scales(const Tensor& scales, ScaleBlock block) {
    const bool type_fits = is_float(scales.dtype) || (matrix_.bits == 8 && is_exponent(scales.dtype));
    const bool by_row = block.rows == 1 || matrix_.code != Code::kPacked;
    if (matrix_.code == Code::kE2M1 || block.rows == 0 || !by_row || !type_fits || !take_scales(scales, block)) {
      return false;
    }
    if (matrix_.obstacle.empty()) matrix_.obstacle = blocks_of(block);
    return true;
  }

  // Only the config can vouch for a block that is no power of two, or for a last one that is cut short.
  void add_scales(std::vector<Quantization> candidates) {
    const Tensor& scales = need_scales();
    if (take_odd_scales(scales, request_.declared.odd_block)) return;
    std::stable_partition(candidates.begin(), candidates.end(),
                          [&](const Quantization& each) { return each == request_.declared.quantization; });
    for (const Quantization& candidate : candidates) {
      if (take_scales(scales, candidate)) return;
    }
    for (int64_t side = 2; columns() % side == 0; side *= 2) {
      if (take_odd_scales(scales, {1, side}) || (rows() % side == 0 && take_odd_scales(scales, {side, side}))) return;
    }
    fail(ErrorKind::kUnsupported, "{}, which are not the scales of a {} x {} matrix in {} or a format like it",
         scales.description(), rows(), columns(), to_text(candidates.front()));
  }

  void add_global_scale() {
    const Tensor* divisor = sources_.take(request_.name, kDivisorEndings);
    const bool packed = matrix_.pieces[kWeights].value_or(Piece{}).view.tensor->name.ends_with("_packed");
    const Tensor& scale = divisor != nullptr
                              ? *divisor
                              : sources_.need(request_.name, packed ? Sources::Endings(kDivisorEndings)
                                                                    : Sources::Endings(kMultiplierEndings));
    require_float(scale);
    const std::optional<View> view = placement_.scalar(scale);
    if (!view) fail(ErrorKind::kBadFile, "{}; it must be one value for each matrix", scale.description());
    matrix_.pieces[kGlobalScales] = {*view, Dtype::kF32, divisor != nullptr ? take_reciprocals : nullptr};
  }

  [[nodiscard]] std::vector<Quantization> group_candidates(wd_format format) const {
    std::vector<Quantization> candidates;
    if (const int group = request_.declared.quantization.group_size; group != 0) candidates.push_back({format, group});
    for (int group = 32; group < columns() && columns() % group == 0; group *= 2) candidates.push_back({format, group});
    candidates.push_back({format, -1});
    return candidates;
  }

  [[nodiscard]] int64_t groups() const { return ceil_div(columns(), matrix_.block.columns); }

  void add_group_index() {
    const Tensor* index = sources_.take(request_.name, kGroupIndexEndings);
    if (index == nullptr) return;
    const Piece piece = words_of(*index, {}, columns(), 1);
    const std::vector<uint32_t> words = piece.words();
    if (std::ranges::all_of(words, [](uint32_t word) { return word == ~0U; })) return;  // compressed-tensors' "unset"
    for (int64_t column = 0; column < columns(); ++column) {
      if (words[column] >= groups()) {
        fail(ErrorKind::kBadFile, "{}, and puts column {} in group {} of {}", index->description(), column,
             static_cast<int32_t>(words[column]), groups());
      }
      if (words[column] != column / matrix_.block.columns) matrix_.group_index = piece;
    }
    if (matrix_.group_index && matrix_.obstacle.empty()) matrix_.obstacle = kReordered;
  }

  // Each row's codes lie end to end in words, whose number tells their width.
  void add_packed_rows(const Tensor& codes) {
    int bits = request_.declared.bits;
    for (const int other : {4, 8, 2, 3, 6, 5, 7}) {
      if (placement_.view(codes, rows(), words_for(columns(), bits))) break;
      if (placement_.view(codes, rows(), words_for(columns(), other))) bits = other;
    }
    add_codes(codes, Code::kPacked, bits, words_for(columns(), bits));
    if (bits != 4) matrix_.obstacle = integers_of(bits);
    add_scales(group_candidates(WD_FORMAT_INT4));
    add_group_index();
  }

  void add_zero_points(const Tensor& zeros, Repack repack) {
    Piece piece = words_of(zeros, placement_, words_for(rows(), matrix_.bits), groups());
    piece.repack = repack;
    matrix_.pieces[kZeroPoints] = piece;
    matrix_.quantization.format = WD_FORMAT_INT4_ZP;
  }

  void add_integers(const Tensor& codes) {
    if (is_quark(codes, request_) || codes.name.ends_with(".qweight")) placement_ = placement_.turned();
    if (is_quark(codes, request_)) {
      add_awq(codes, kZeroPointEndings, request_.quark_integers == QuarkIntegers::kSigned);
    } else if (!codes.name.ends_with(".qweight")) {
      add_packed_rows(codes);
      if (request_.declared.quantization.format == WD_FORMAT_INT4_ZP) sources_.need(request_.name, kZeroPointEndings);
      if (const Tensor* zeros = sources_.take(request_.name, kZeroPointEndings)) add_zero_points(*zeros, nullptr);
    } else if (rows() % kCodesInWord == 0 && placement_.view(codes, rows() / kCodesInWord, columns())) {
      add_awq(codes, kQzerosEndings, false);
    } else {
      add_packed_rows(codes);
      add_gptq_zero_points(sources_.need(request_.name, kQzerosEndings));
    }
  }

  void add_awq(const Tensor& codes, Sources::Endings zero_endings, bool is_signed) {
    if (rows() % kCodesInWord != 0 || columns() % kCodesInWord != 0) {
      fail(ErrorKind::kUnsupported, "{}; its sides must be multiples of 8", codes.description());
    }
    matrix_.pieces[kWeights] = {view_of(codes, placement_, rows() / kCodesInWord, columns()), Dtype::kI32,
                                is_signed ? signed_awq_weights_to_rows : awq_weights_to_rows};
    matrix_.code = Code::kPacked;
    matrix_.bits = 4;
    add_scales(group_candidates(WD_FORMAT_INT4));
    add_group_index();
    add_zero_points(sources_.need(request_.name, zero_endings),
                    is_signed ? signed_awq_zero_points_in_order : awq_zero_points_in_order);
  }

  // The one value of all the zero points, if they have one.
  [[nodiscard]] std::optional<uint32_t> common_zero_point(const Tensor& zeros) const {
    const std::vector<uint32_t> words = words_of(zeros, placement_, words_for(rows(), matrix_.bits), groups()).words();
    const uint32_t first = field_at(words.data(), groups(), matrix_.bits, 0);
    for (int64_t group = 0; group < groups(); ++group) {
      for (int64_t row = 0; row < rows(); ++row) {
        if (field_at(words.data() + group, groups(), matrix_.bits, row) != first) return std::nullopt;
      }
    }
    return first;
  }

  // Symmetric weights need none, and show by their zero points which of the two layouts they are in.
  void add_gptq_zero_points(const Tensor& zeros) {
    const GptqZeros layout = request_.gptq_zeros;
    if (layout == GptqZeros::kUnknown || request_.declared.quantization.format != WD_FORMAT_INT4_ZP) {
      const uint32_t middle = 1U << (matrix_.bits - 1);
      const std::optional<uint32_t> common = common_zero_point(zeros);
      if (common == middle - 1 && layout != GptqZeros::kPlain) return;
      if (common == middle && layout != GptqZeros::kLessOne) return;
      if (layout == GptqZeros::kUnknown) {
        fail(ErrorKind::kBadFile, "{}, as in GPTQ, but config.json has no GPTQ quantization_config to give its layout",
             zeros.description());
      }
      if (common) {
        fail(ErrorKind::kBadFile, "{}, with zero points other than {}; check sym and checkpoint_format in config.json",
             zeros.description(), middle);
      }
    }
    const bool less_one = layout == GptqZeros::kLessOne;
    matrix_.zero_points_less_one = less_one && matrix_.bits != 4;
    add_zero_points(zeros, less_one && matrix_.bits == 4 ? gptq_zero_points_plus_one : nullptr);
  }

  // Some writers store zeros for formats that have no zero points.
  void ignore_unused_zero_points() {
    const Tensor* zeros = sources_.peek(request_.name, kZeroPointEndings);
    if (zeros == nullptr || matrix_.pieces[kZeroPoints] || zeros->dtype == Dtype::kOther) return;
    if (std::ranges::all_of(Piece{whole(*zeros), zeros->dtype}.words(), [](uint32_t word) { return word == 0; })) {
      sources_.ignore(request_.name, kZeroPointEndings);
    }
  }

  void add_bias() {
    const Tensor* bias = sources_.take(request_.name, kBiasEndings);
    if (bias == nullptr && !request_.needs_bias) return;
    if (bias == nullptr) bias = &sources_.need(request_.name, endings(placement_.experts == 0 ? ".bias" : "_bias"));
    require_float(*bias);
    matrix_.pieces[kBias] = {view_of(*bias, placement_, rows(), 1), bias->dtype};
  }

  Sources& sources_;
  const MatrixRequest& request_;
  Placement placement_;
  StoredMatrix matrix_;
};

}  // namespace

StoredMatrix find_matrix(Sources& sources, const MatrixRequest& request) {
  return MatrixFinder(sources, request).find();
}

const Tensor* peek_codes(Sources& sources, const std::string& name) { return sources.peek(name, kCodeEndings); }

Shape size_of_matrix(Sources& sources, const MatrixRequest& request) {
  const Tensor& codes = sources.need(request.name, kCodeEndings);
  const auto checked = [&](Shape shape) {
    if (shape.size() == 2 && std::ranges::min(shape) >= 1 && std::ranges::max(shape) <= WD_MAX_WIDTH) return shape;
    fail(ErrorKind::kUnsupported, "{}; it must be a matrix with sides from 1 to {}", codes.description(),
         int{WD_MAX_WIDTH});
  };
  const int64_t height = checked(codes.shape)[0];
  const int64_t width = codes.shape[1];
  const Tensor* scales = sources.peek(request.name, kScaleEndings);
  const bool is_int8 = codes.dtype == Dtype::kI8 && scales != nullptr && is_float(scales->dtype);
  if (is_bytes(codes.dtype) && !is_int8) return checked({height, 2 * width});
  if (codes.dtype != Dtype::kI32) return {height, width};

  if (!codes.name.ends_with(".qweight") && !is_quark(codes, request)) {
    const Tensor* stated = sources.peek(request.name, kShapeEndings);
    if (stated == nullptr || stated->shape != Shape{2} ||
        (stated->dtype != Dtype::kI32 && stated->dtype != Dtype::kI64)) {
      return checked({height, width * 32 / request.declared.bits});
    }
    const std::vector<uint32_t> words = Piece{whole(*stated), stated->dtype}.words();
    return checked({height, words[words.size() / 2]});
  }
  const bool is_gptq = scales != nullptr && !scales->shape.empty() && scales->shape.back() == width;
  if (!is_gptq) return checked({kCodesInWord * width, height});
  const Shape& zeros = sources.need(request.name, kQzerosEndings).shape;
  const int64_t bits = zeros.empty() || width % 32 != 0 ? request.declared.bits : zeros.back() * 32 / width;
  return checked({width, height * 32 / std::clamp<int64_t>(bits, 1, 8)});
}

}  // namespace wd::checkpoint
