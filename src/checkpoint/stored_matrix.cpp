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
constexpr auto kGroupIndexEndings = endings(".g_idx", ".weight_g_idx");
constexpr auto kBiasEndings = endings(".bias", "_bias");
// Activations are never quantised here, so their scales have no use.
constexpr auto kIgnoredEndings = endings(".input_scale", "_input_scale", ".input_global_scale", ".input_zero_point",
                                         ".activation_scale", "_activation_scale", ".weight_shape");

constexpr int kCodesInWord = 8;

bool is_bytes(Dtype dtype) { return dtype == Dtype::kU8 || dtype == Dtype::kI8; }
bool is_exponent(Dtype dtype) { return dtype == Dtype::kU8 || dtype == Dtype::kE8M0; }

class MatrixFinder {
 public:
  MatrixFinder(Sources& sources, const MatrixRequest& request)
      : sources_(sources), request_(request), placement_(request.placement) {}

  StoredMatrix find() && {
    const Tensor& codes = need_codes();
    if (is_float(codes.dtype)) {
      matrix_.pieces[kWeights] = {view_of(codes, placement_, rows(), columns()), Dtype::kBF16};
    } else if (codes.dtype == Dtype::kE4M3) {
      add_codes(codes, columns());
      add_scales({{WD_FORMAT_FP8_BLOCK}, {WD_FORMAT_MXFP8}, {WD_FORMAT_FP8_CHANNEL}, {WD_FORMAT_FP8_TENSOR}});
    } else if (is_bytes(codes.dtype)) {
      add_codes(codes, columns() / 2);
      add_scales({{WD_FORMAT_MXFP4}, {WD_FORMAT_NVFP4}});
      if (matrix_.quantization.format == WD_FORMAT_NVFP4) add_global_scale();
    } else if (codes.dtype == Dtype::kI32) {
      add_integers(codes);
    } else {
      fail(ErrorKind::kUnsupported, "{}; no supported format has weights of that type", codes.description());
    }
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
    fail(ErrorKind::kBadFile, "{}; config.json needs {}", tensor.description(), to_text(needed));
  }

  static Piece words_of(const Tensor& tensor, const Placement& placement, int64_t height, int64_t width) {
    if (tensor.dtype != Dtype::kI32) fail(ErrorKind::kUnsupported, "{}; it must be I32", tensor.description());
    return {view_of(tensor, placement, height, width), Dtype::kI32};
  }

  static void require_float(const Tensor& tensor) {
    if (!is_float(tensor.dtype)) fail(ErrorKind::kUnsupported, "{}; it must be BF16, F16 or F32", tensor.description());
  }

  void add_codes(const Tensor& codes, int64_t width) {
    matrix_.pieces[kWeights] = {view_of(codes, placement_, rows(), width), codes.dtype};
  }

  // Fused block scales are the gate's grid and then the up's. One grid over both may have the very same shape.
  [[nodiscard]] bool splits_into_parts(int64_t block_rows) const {
    if (placement_.parts == 1 || block_rows == 1 || block_rows == kWholeAxis) return true;
    const bool unlike_one_grid = ceil_div(2 * rows(), block_rows) != 2 * ceil_div(rows(), block_rows);
    return !placement_.interleaved && (rows() % block_rows == 0 || unlike_one_grid);
  }

  [[nodiscard]] std::optional<View> scales_as(const Tensor& scales, const Quantization& quantization) const {
    const FormatInfo& format = format_info(quantization.format);
    bool type_fits = is_float(scales.dtype) || (format.bits == 8 && is_exponent(scales.dtype));
    if (format.scale_dtype == WD_E8M0) type_fits = is_exponent(scales.dtype);
    if (format.scale_dtype == WD_E4M3) type_fits = scales.dtype == Dtype::kE4M3;
    if (!type_fits || !splits_into_parts(format.block_rows)) return std::nullopt;
    if (format.block_rows == kWholeAxis) return placement_.scalar(scales);
    return placement_.view(scales, ceil_div<int64_t>(rows(), format.block_rows),
                           ceil_div<int64_t>(columns(), block_columns(format, quantization.group_size)));
  }

  void add_scales(std::vector<Quantization> candidates) {
    const Tensor& scales = need_scales();
    std::stable_partition(candidates.begin(), candidates.end(),
                          [&](const Quantization& each) { return each == request_.expected; });
    for (const Quantization& candidate : candidates) {
      if (const std::optional<View> view = scales_as(scales, candidate)) {
        matrix_.quantization = candidate;
        matrix_.pieces[kScales] = {*view, scales.dtype};
        return;
      }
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

  // Returns the number of groups in a row. Only the config can vouch for a last group that is cut short.
  int64_t add_group_scales(wd_format format) {
    std::vector<Quantization> candidates;
    for (int group = 32; group < columns() && columns() % group == 0; group *= 2) candidates.push_back({format, group});
    candidates.push_back({format, -1});
    if (request_.expected.group_size != 0)
      candidates.insert(candidates.begin(), {format, request_.expected.group_size});
    add_scales(candidates);

    const int64_t group = matrix_.quantization.group_size == -1 ? columns() : matrix_.quantization.group_size;
    if (const Tensor* index = sources_.take(request_.name, kGroupIndexEndings)) {
      matrix_.redundancies.push_back({Redundancy::Kind::kGroupIndex, words_of(*index, {}, columns(), 1), group});
    }
    return ceil_div(columns(), group);
  }

  void add_integers(const Tensor& codes) {
    if (codes.name.ends_with(".qweight")) {
      placement_ = placement_.turned();
      if (placement_.view(codes, rows() / kCodesInWord, columns())) {
        add_awq(codes);
      } else {
        add_gptq(codes);
      }
      return;
    }
    add_codes(codes, columns() / kCodesInWord);
    const bool asymmetric = request_.expected.format == WD_FORMAT_INT4_ZP;
    const Tensor* zeros =
        asymmetric ? &sources_.need(request_.name, kZeroPointEndings) : sources_.take(request_.name, kZeroPointEndings);
    const int64_t groups = add_group_scales(zeros != nullptr ? WD_FORMAT_INT4_ZP : WD_FORMAT_INT4);
    if (zeros != nullptr) matrix_.pieces[kZeroPoints] = zero_points(*zeros, groups, nullptr);
  }

  [[nodiscard]] Piece zero_points(const Tensor& zeros, int64_t groups, Repack repack) const {
    Piece piece = words_of(zeros, placement_, ceil_div<int64_t>(rows(), kCodesInWord), groups);
    piece.repack = repack;
    return piece;
  }

  void add_awq(const Tensor& codes) {
    matrix_.pieces[kWeights] = {view_of(codes, placement_, rows() / kCodesInWord, columns()), Dtype::kI32,
                                awq_weights_to_rows};
    const int64_t groups = add_group_scales(WD_FORMAT_INT4_ZP);
    matrix_.pieces[kZeroPoints] =
        zero_points(sources_.need(request_.name, kQzerosEndings), groups, awq_zero_points_in_order);
  }

  void add_gptq(const Tensor& codes) {
    add_codes(codes, columns() / kCodesInWord);
    if (request_.gptq_zeros == GptqZeros::kUnknown) {
      fail(ErrorKind::kBadFile, "{}, as in GPTQ, but config.json has no GPTQ quantization_config", codes.description());
    }
    const bool symmetric = request_.expected.format == WD_FORMAT_INT4;
    const int64_t groups = add_group_scales(symmetric ? WD_FORMAT_INT4 : WD_FORMAT_INT4_ZP);
    const Piece zeros = zero_points(sources_.need(request_.name, kQzerosEndings), groups,
                                    request_.gptq_zeros == GptqZeros::kLessOne ? gptq_zero_points_plus_one : nullptr);
    if (symmetric) {
      matrix_.redundancies.push_back({Redundancy::Kind::kSymmetricZeroPoints, zeros});
    } else {
      matrix_.pieces[kZeroPoints] = zeros;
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

Shape size_of_matrix(Sources& sources, const std::string& name) {
  const Tensor& codes = sources.need(name, kCodeEndings);
  const auto in_range = [](int64_t size) { return size >= 1 && size <= WD_MAX_WIDTH; };
  if (codes.shape.size() != 2 || !std::ranges::all_of(codes.shape, in_range)) {
    fail(ErrorKind::kUnsupported, "{}; it must be a matrix with sides from 1 to {}", codes.description(),
         int{WD_MAX_WIDTH});
  }
  const int64_t height = codes.shape[0];
  const int64_t width = codes.shape[1];
  if (is_bytes(codes.dtype)) return {height, 2 * width};
  if (codes.dtype != Dtype::kI32) return {height, width};
  if (!codes.name.ends_with(".qweight")) return {height, kCodesInWord * width};
  const Shape& scales = sources.need(name, endings(".scales")).shape;
  const bool gptq = !scales.empty() && scales.back() == width;
  return gptq ? Shape{width, kCodesInWord * height} : Shape{kCodesInWord * width, height};
}

}  // namespace wd::checkpoint
