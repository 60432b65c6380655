// Quantizes a dense matrix to int4 or int8, in one pass. jaxgemm/_portable/quantize.py follows the
// same rule to the bit.
#include "common/device.h"
#include "formats/scale_rules.cuh"
#include "passes/quantize/dense_tile.cuh"
#include "passes/quantize/integers.h"

namespace jaxgemm {
namespace {

// Subnormal numbers count as zero, as they do on some devices.
JAXGEMM_DEVICE float flushed(float x) { return fabsf(x) < kLeastNormal ? 0.0f : x; }

// The bits of a block's largest magnitude on each side of zero. As integers, they put NaN on top.
struct Extremes {
  uint32_t above = 0, below = 0;

  JAXGEMM_DEVICE void add(float x) {
    const uint32_t bits = __float_as_uint(x), magnitude = bits & INT32_MAX;
    above = max(above, bits == magnitude ? magnitude : 0);
    below = max(below, bits == magnitude ? 0 : magnitude);
  }

  JAXGEMM_DEVICE void join_lanes(int count) {
    for (int lanes = 1; lanes < count; lanes *= 2) {
      above = max(above, __shfl_xor_sync(kAllLanes, above, lanes));
      below = max(below, __shfl_xor_sync(kAllLanes, below, lanes));
    }
  }
};

class IntegerRule {
 public:
  // `greatest` is the largest number that both the dense type and bf16 hold.
  JAXGEMM_DEVICE IntegerRule(const QuantizeIntegers& p, Extremes extremes, float greatest)
      : least_(p.conversion.values.dtype == DType::kI4 ? -8 : -128) {
    const float amax = __uint_as_float(max(extremes.above, extremes.below));
    const float above = flushed(p.zero_points ? __uint_as_float(extremes.above) : amax);
    const float below = flushed(p.zero_points ? __uint_as_float(extremes.below) : amax);
    const float part = amax < 0x1p126f ? 1.0f : 0.5f;  // The range could overflow.
    divisor_ =
        fmaxf(__fdiv_ru(part * above + part * below, part * (-2 * least_ - 1)), kLeastNormal);
    if (p.conversion.scales.dtype == DType::kBF16) {
      divisor_ = __uint_as_float((__float_as_uint(divisor_) + 0xFFFF) >> 16 << 16);
    }
    is_finite_ = is_finite(amax);
    scale = !is_finite_ ? __uint_as_float(kNanBits) : amax < kLeastNormal ? 0 : divisor_;
    zero_point = p.zero_points && is_finite_ ? least_ + rintf(__fdiv_rn(below, divisor_)) : 0;
    reach_ = floorf(__fdiv_rn(greatest, divisor_));  // One more code would not be finite.
  }

  JAXGEMM_DEVICE int code(float x) const {
    const float level = fminf(fmaxf(rintf(__fdiv_rn(flushed(x), divisor_)), -reach_), reach_);
    return is_finite_ ? fminf(fmaxf(level + zero_point, least_), -least_ - 1) : 0;
  }

  float scale, zero_point;

 private:
  float least_, divisor_, reach_;
  bool is_finite_;
};

template <DType kType>
JAXGEMM_DEVICE void store_codes(const int (&codes)[kRunLength], const Matrix& m, int64_t offset) {
  constexpr int kBits = bit_width(kType), kPerWord = 32 / kBits;
  Vector<kType, kRunLength> run{};
#pragma unroll
  for (int i = 0; i < kRunLength; ++i) {
    run.words[i / kPerWord] |= uint32_t(codes[i] & ((1 << kBits) - 1)) << i % kPerWord * kBits;
  }
  run.store(m, offset);
}

template <DType kDense, bool kTransposed>
__global__ void __launch_bounds__(kTileThreads)
    quantize_integers_kernel(const __grid_constant__ QuantizeIntegers p, const TileGrid grid) {
  const Conversion& c = p.conversion;
  Patch<kDense, kTransposed, kRunLength> patch(grid.tile(blockIdx.x));
  patch.load(c.dense);
#pragma unroll
  for (int r = 0; r < patch.kRows; ++r) {
    const int row = patch.row + r, block = patch.col / c.block_cols;
    Extremes extremes;
    if (!p.above) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) extremes.add(patch.get(r, i));
      extremes.join_lanes(c.block_cols / kRunLength);
    }
    if (!patch.holds_row(c.values, r)) continue;
    if (p.above) {
      extremes = {*p.above.at<const uint32_t>(patch.batch, row),
                  *p.below.at<const uint32_t>(patch.batch, row)};
    }
    const IntegerRule rule(p, extremes, kDense == DType::kF16 ? 65504.0f : kGreatestAmax);
    int codes[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) codes[i] = rule.code(patch.get(r, i));
    const int64_t offset = c.values.offset(patch.batch, row, patch.col);
    c.values.dtype == DType::kI4 ? store_codes<DType::kI4>(codes, c.values, offset)
                                 : store_codes<DType::kI8>(codes, c.values, offset);
    if (patch.col != block * c.block_cols) continue;
    if (p.zero_points) *p.zero_points.at<int8_t>(patch.batch, row, block) = rule.zero_point;
    if (c.scales.dtype == DType::kF32) {
      *c.scales.at<float>(patch.batch, row, block) = rule.scale;
    } else {
      *c.scales.at<uint16_t>(patch.batch, row, block) = __float_as_uint(rule.scale) >> 16;
    }
  }
}

auto loaded_kernel(const Matrix& dense) {
  void (*kernel)(QuantizeIntegers, TileGrid);
  with_dense_layout(dense, [&](auto type, auto transposed) {
    kernel = load_kernel<quantize_integers_kernel<type.value, transposed.value>>();
  });
  return kernel;
}

}  // namespace

void load_quantize_integers(const Conversion& c) { loaded_kernel(c.dense); }

void launch_quantize_integers(const QuantizeIntegers& problem, cudaStream_t stream) {
  const TileGrid grid(problem.conversion.dense);
  launch_kernel(loaded_kernel(problem.conversion.dense), {dim3(grid.count()), kTileThreads, stream},
                problem, grid);
}

}  // namespace jaxgemm
