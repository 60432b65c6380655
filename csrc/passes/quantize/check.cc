#include "common/error.h"
#include "passes/quantize/affine.h"
#include "passes/quantize/integers.h"

namespace jaxgemm {
namespace {

bool has_shape(const Matrix& m, const Matrix& batch, int rows, int cols) {
  return m.outer == batch.outer && m.inner == batch.inner && m.rows == rows && m.cols == cols;
}

bool is_nvfp4(const Conversion& c) {
  return c.values.dtype == DType::kE2M1 && c.scales.dtype == DType::kE4M3 && c.block_cols == 16;
}

}  // namespace

void check_blocks(const Matrix& values, const Matrix& scales, int block_rows, int block_cols) {
  check_format(values.dtype, scales.dtype, block_rows, block_cols);
  require(!is_wide(values.dtype), "the values ", values, " must be narrow");
  require(has_shape(scales, values, ceil_div(values.rows, block_rows),
                    blocks_in(values.cols, block_cols)),
          "the scales ", scales, " do not fit the values ", values, " in blocks of ", block_rows,
          "x", block_cols);
}

static void check_layouts(const Conversion& c) {
  const Matrix &dense = c.dense, &values = c.values;
  check_blocks(values, c.scales, c.block_rows, c.block_cols);
  require(is_wide(dense.dtype) && has_shape(dense, values, values.rows, values.cols),
          "the dense matrix ", dense, " must be f32, bf16 or f16 in the shape of the values ",
          values);
  require(values.row_major() && values.cols % kRunLength == 0, "the values ", values,
          " need contiguous rows, padded to a multiple of ", kRunLength);
  require(dense.row_major() || (dense.row_stride == 1 && dense.rows % kTransposedRowMultiple == 0),
          "the transposed matrix ", dense, " needs contiguous columns, padded to a multiple of ",
          kTransposedRowMultiple);
  const Matrix& tensor = c.tensor_scale;
  require(!tensor || (tensor.dtype == DType::kF32 && (has_shape(tensor, values, 1, 1) ||
                                                      has_shape(tensor, values, values.rows, 1))),
          "the tensor scale ", tensor, " must be one f32 for each matrix or row of ", values);
}

void check_conversion(const Conversion& c) {
  require(!is_narrow_integer(c.values.dtype), "this call does not convert ", c.values);
  check_layouts(c);
}

void check_quantize_integers(const QuantizeIntegers& p) {
  const Conversion& c = p.conversion;
  const bool has_whole_rows = c.block_cols == kWholeRow;
  check_layouts(c);
  require(is_narrow_integer(c.values.dtype) && !c.tensor_scale &&
              c.scales.dtype == (has_whole_rows ? DType::kF32 : DType::kBF16),
          c.values, " must be integers, with bf16 scales for groups and f32 ones for rows");
  check_zero_points(p.zero_points, c.values.dtype, c.scales);
  for (const Matrix& m : {p.above, p.below}) {
    require(has_whole_rows ? m && m.dtype == DType::kF32 && same_layout(m, c.scales) : !m,
            "whole rows, and only those, need their extremes in f32, laid out as ", c.scales);
  }
}

void check_quantize(const QuantizeProblem& p) {
  const Conversion& c = p.conversion;
  check_conversion(c);
  require(c.block_cols < 128 || c.scales.dtype == DType::kF32,
          "block FP8 is quantized with f32 scales, not ", c.scales.dtype);
  require(c.block_cols != kWholeRow || (c.dense.row_major() && c.dense.batch_size() == 1),
          "whole rows are quantized only in one matrix of contiguous ones, not in ", c.dense);
  require(!is_nvfp4(c) || (c.tensor_scale && p.tensor_amax && p.tensor_amax.dtype == DType::kF32 &&
                           has_shape(p.tensor_amax, c.values, c.tensor_scale.rows, 1)),
          "NVFP4 needs a tensor scale, and an f32 tensor amax of the same shape");
}

void check_rescale(const Rescale& problem) {
  const auto& [values, factors, out] = problem;
  require(out.dtype == values.dtype && out.row_major() &&
              has_shape(out, values, values.rows, values.cols),
          "the result ", out, " must be like the values ", values);
  require(values.dtype == DType::kE4M3 && values.row_major() && values.cols % kRescaleBlock == 0 &&
              factors.dtype == DType::kF32 &&
              has_shape(factors, values, values.rows, values.cols / kRescaleBlock),
          values, " must be e4m3 in whole blocks, and ", factors, " one f32 for each");
}

void check_quantize_derivatives(const QuantizeDerivatives& p) {
  for (const Matrix* m : {&p.g, &p.u, &p.hidden_gradient, p.dense, p.dense + 1, p.dense + 2}) {
    require(!*m || (m->dtype == DType::kBF16 && same_layout(*m, p.u)), *m,
            " must be bf16, in the layout of ", p.u);
  }
  check_scores(p.scores, p.score_parts, p.u);
  if (!p.g) check_without_gate(p.gate);
  require(p.g || !p.scores, "a layer with no gate takes no scores");
  for (int i = !p.g; i < 2; ++i) check_quantize(p.along_rows[i]);
  for (int i = !p.g; i < 3; ++i) {
    if (!p.dense[i]) check_quantize(p.along_cols[i]);
  }
  for (const Matrix& sums : p.column_sums) check_column_sums(sums, kScaleBlock, p.u);
}

void check_requantize(const Requantize& p) {
  const Conversion& c = p.transposed.conversion;
  check_blocks(p.values, p.scales, 1, kScaleBlock);
  check_quantize(p.transposed);
  require(p.values.dtype == DType::kE4M3 && p.scales.dtype == DType::kF32 && p.values.row_major() &&
              p.values.cols % kRunLength == 0 && c.values.dtype == DType::kE4M3 &&
              c.block_cols == kScaleBlock,
          "only block FP8 in aligned rows is requantized, not ", p.values, " to ", c.values);
}

void check_quantize_affine(const QuantizeAffine& p) {
  const auto has_float_rows = [](const Matrix& m) {
    return (m.dtype == DType::kBF16 || m.dtype == DType::kF32) && m.row_major() &&
           m.offset({m.outer - 1, m.inner - 1}, m.rows - 1) == (m.total_rows() - 1) * m.cols &&
           m.outer == 1;
  };
  const int64_t rows = p.x.total_rows();
  require(has_float_rows(p.x) && p.x.cols % kRunLength == 0 && rows <= INT32_MAX, p.x,
          " must be under 2^31 contiguous rows of bf16 or f32, in multiples of ", kRunLength);
  for (const Matrix& m : {p.shift, p.factor}) {
    require(!m || (m.dtype == DType::kF32 && has_shape(m, {}, rows, 1)), m,
            " must be one f32 for each row of ", p.x);
  }
  for (const Matrix& m : {p.gain, p.bias}) {
    require(!m || (has_float_rows(m) && has_shape(m, {}, m.rows, p.x.cols) && rows % m.rows == 0),
            m, " must be rows of bf16 or f32, each for an equal share of ", p.x);
  }
  require(bool(p.either().values), "the call asks for neither form of ", p.x);
  for (const QuantizeProblem& form : {p.along_rows, p.along_cols}) {
    const Conversion& c = form.conversion;
    if (!c.values) continue;
    check_quantize(form);
    require(c.values.dtype == DType::kE4M3 && c.block_cols != kWholeRow,
            "an affine map is quantized only to blocks of E4M3, not to ", c.values);
  }
}

void check_quantize_both(const QuantizeBoth& p) {
  check_column_sums(p.column_sums, kScaleBlock, p.along_rows.conversion.dense);
  for (const QuantizeProblem* each : {&p.along_rows, &p.along_cols}) {
    check_quantize(*each);
    const Conversion& c = each->conversion;
    require(c.values.dtype == DType::kE4M3 && c.block_cols != kWholeRow &&
                c.dense.row_major() == (each == &p.along_rows),
            "both orientations come only from contiguous rows, and only as E4M3, not ", c.values);
  }
}

}  // namespace jaxgemm
