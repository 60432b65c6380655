// Marks the rows of a fast MX product that the exponent shift may have spoiled.
//
// With dA and dB the shift's rounding errors, Hoelder's inequality bounds the error of one output
// by |dA_i|_1 * amax(B_n) + amax(A_i) * |dB_n|_1. So the error of row i has a norm of at most
//
//     |dA_i|_1 * sqrt(sum_n amax(B_n)^2)  +  amax(A_i) * sqrt(sum_n |dB_n|_1^2),
//
// and the row passes if that is a small enough part of its own norm. This holds for any data. A
// part of the row bounds its norm from below, so ordinary rows pass after a few outputs are read.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cfloat>

#include "common/device.h"
#include "epilogue/fusion.cuh"
#include "passes/mx/route.h"

namespace jaxgemm::mx {
namespace {

namespace cg = cooperative_groups;

// The promise is 5e-4. The rest covers the rounding of the bounds and of the result.
constexpr double kTolerance = 4.5e-4;

constexpr int kThreads = 512;
constexpr int kThreadsPerRow = 8;
constexpr int kRowsPerBlock = kThreads / kThreadsPerRow;
constexpr int kReadsInFlight = 16;
static_assert(kRowsPerBlock % RowMask::kRowsPerWord == 0);

struct Params {
  Matrix a_factors, a_bounds, b_factors, b_bounds, out, alpha;
  float slope;  // The activation's steepest.
  RowMask redone;
  Divisor blocks_per_member, inner_batch;
};

// Sums over B's rows. They are doubles because the square of a scale can leave float32's range.
struct ColumnSummary {
  double amax_squares = 0, loss_squares = 0;
  float least_scale = INFINITY, greatest_scale = 0;

  JAXGEMM_DEVICE ColumnSummary operator+(const ColumnSummary& other) const {
    return {amax_squares + other.amax_squares, loss_squares + other.loss_squares,
            fminf(least_scale, other.least_scale), fmaxf(greatest_scale, other.greatest_scale)};
  }
};

JAXGEMM_DEVICE ColumnSummary summarise_columns(const Params& params, BatchIndex batch) {
  const float* scales = params.b_factors.at<const float>(batch);
  const float* all_bounds = params.b_bounds.at<const float>(batch);
  ColumnSummary summary;
#pragma unroll 8
  for (int n = threadIdx.x; n < params.out.cols; n += kThreads) {
    const float scale = __ldg(scales + n * params.b_factors.row_stride);
    const auto bounds = bit_cast<RowBounds>(
        __ldg(reinterpret_cast<const float2*>(all_bounds + n * params.b_bounds.row_stride)));
    const double amax = double{bounds.amax} * scale, loss = double{bounds.loss} * scale;
    // Rows of zeros (scale 0) and of NaN come out the same on both routes.
    if (scale > 0) summary = summary + ColumnSummary{amax * amax, loss * loss, scale, scale};
  }

  constexpr int kWarps = kThreads / 32;
  __shared__ double storage[kWarps * sizeof(ColumnSummary) / sizeof(double)];
  auto* by_warp = reinterpret_cast<ColumnSummary*>(storage);
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const auto add = [](const ColumnSummary& x, const ColumnSummary& y) { return x + y; };
  summary = cg::reduce(warp, summary, add);
  if (warp.thread_rank() == 0) by_warp[warp.meta_group_rank()] = summary;
  __syncthreads();
  return cg::reduce(cg::tiled_partition<kWarps>(warp), by_warp[threadIdx.x % kWarps], add);
}

// The sum of squares of the finite outputs in one stretch of a row.
template <DType kType, class Group>
JAXGEMM_DEVICE double stretch_squares(const Matrix& out, int64_t row_offset, int first,
                                      const Group& group) {
  float values[kReadsInFlight];
#pragma unroll
  for (int i = 0; i < kReadsInFlight; ++i) {
    const int col = first + i * kThreadsPerRow + group.thread_rank();
    values[i] = col < out.cols ? load_as_float(out.data, kType, row_offset + col) : 0.0f;
  }
  double squares = 0;
#pragma unroll
  for (float value : values) squares += isfinite(value) ? double{value} * value : 0.0;
  return cg::reduce(group, squares, cg::plus<double>());
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) guard_kernel(const __grid_constant__ Params params) {
  constexpr int kStretch = kReadsInFlight * kThreadsPerRow;
  constexpr int kWords = kRowsPerBlock / RowMask::kRowsPerWord;
  const Matrix& out = params.out;
  const auto [member, block] = params.blocks_per_member.divide(blockIdx.x);
  const auto [outer, inner] = params.inner_batch.divide(member);
  const BatchIndex batch{outer, inner};
  const int first_row = block * kRowsPerBlock, in_block = threadIdx.x / kThreadsPerRow;
  const int row = min(first_row + in_block, out.rows - 1);
  const auto group = cg::tiled_partition<kThreadsPerRow>(cg::this_thread_block());

  __shared__ uint32_t marks[kWords];
  if (threadIdx.x < kWords) marks[threadIdx.x] = 0;
  const float scale = *params.a_factors.at<const float>(batch, row);
  const auto bounds = *reinterpret_cast<const RowBounds*>(params.a_bounds.at<float>(batch, row));
  const ColumnSummary columns = summarise_columns(params, batch);
  // All that is the shift's work, which had ended before the fast product let this kernel start.
  await_earlier_kernels();
  double squares = stretch_squares<kType>(out, out.offset(batch, row), 0, group);

  if (first_row + in_block < out.rows && scale > 0 && columns.greatest_scale > 0) {
    const double gain = params.slope * fabsf(member_scalar<float>(params.alpha, batch));
    const double error =
        gain * scale *
        (bounds.loss * sqrt(columns.amax_squares) + bounds.amax * sqrt(columns.loss_squares));
    const double needed = error * error / (kTolerance * kTolerance);
    for (int first = kStretch; first < out.cols && squares < needed; first += kStretch) {
      squares += stretch_squares<kType>(out, out.offset(batch, row), first, group);
    }
    // The epilogue multiplies the two scales in float32.
    const bool scales_fit =
        scale * columns.least_scale >= FLT_MIN && scale * columns.greatest_scale <= FLT_MAX;
    // Written so that an error of NaN, which an infinite E5M2 element can cause, fails.
    const bool passes = scales_fit && squares >= needed;
    if (!passes && group.thread_rank() == 0) {
      atomicOr(&marks[in_block / RowMask::kRowsPerWord], 1u << in_block % RowMask::kRowsPerWord);
    }
  }

  __syncthreads();
  const int word_row = first_row + threadIdx.x * RowMask::kRowsPerWord;
  if (threadIdx.x < kWords && word_row < out.rows) {
    params.redone.word(member, word_row) = marks[threadIdx.x];
    if (marks[threadIdx.x] != 0) atomicOr(params.redone.any, 1);
  }
}

auto loaded_kernel(DType result) {
  return result == DType::kBF16  ? load_kernel<guard_kernel<DType::kBF16>, Gpu::kHopper>()
         : result == DType::kF16 ? load_kernel<guard_kernel<DType::kF16>, Gpu::kHopper>()
                                 : load_kernel<guard_kernel<DType::kF32>, Gpu::kHopper>();
}

}  // namespace

void load_guard() {
  for (DType result : {DType::kBF16, DType::kF16, DType::kF32}) loaded_kernel(result);
}

void launch_guard(const Route& route, cudaStream_t stream) {
  const Matrix& out = route.out;
  const int blocks_per_member = ceil_div(out.rows, kRowsPerBlock);
  const int64_t blocks = out.batch_size() * blocks_per_member;
  require(blocks <= INT32_MAX, "the result ", out, " has too many rows: split the batch");
  const bool gated = route.fusion.activation > Activation::kRelu;
  launch_kernel(loaded_kernel(out.dtype), {dim3(blocks), kThreads, stream, 0, Start::kEarly},
                Params{route.a.factors, route.a.bounds, route.b.factors, route.b.bounds, out,
                       route.fusion.alpha, gated ? 1.13f : 1.0f, route.redone,
                       Divisor(blocks_per_member), Divisor(out.inner)});
}

}  // namespace jaxgemm::mx
