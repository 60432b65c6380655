// Quantizes a dense matrix to E4M3, with one scale for each row. A row waits in registers for its
// scale, and what does not fit there is read again, from the cache.
#include <algorithm>

#include "common/device.h"
#include "formats/scale_rules.cuh"
#include "passes/quantize/dense_tile.cuh"
#include "passes/quantize/quantize.h"

namespace jaxgemm {
namespace {

constexpr int kMaxThreads = 1024, kThreadsForShortRows = 256;
constexpr int kHeldRuns = 2;

// A warp takes a short row, and the whole block a long one.
template <DType kDense>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_rows_kernel(const __grid_constant__ Conversion c, int threads_per_row, int rows) {
  __shared__ uint32_t warp_amaxes[kMaxThreads / kWarpSize];
  const bool is_long = threads_per_row > kWarpSize;
  const int64_t row =
      is_long ? blockIdx.x : (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  if (row >= rows) return;
  const int first = (is_long ? threadIdx.x : lane_index()) * kRunLength;
  const int stride = threads_per_row * kRunLength, cols = c.dense.cols;
  Vector<kDense, kRunLength> held[kHeldRuns];
#pragma unroll
  for (int i = 0; i < kHeldRuns; ++i) {
    if (first + i * stride < cols) held[i].load(c.dense, row * cols + first + i * stride);
  }
  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      if (first + i * stride < cols) visit(held[i], row * cols + first + i * stride);
    }
#pragma unroll 1
    for (int64_t col = first + kHeldRuns * stride; col < cols; col += stride) {
      Vector<kDense, kRunLength> run;
      run.load(c.dense, row * cols + col);
      visit(run, row * cols + col);
    }
  };

  uint32_t amax = 0;  // Magnitudes are compared as integers, which puts NaN above everything.
  for_each_run([&](const auto& run, int64_t) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) amax = max(amax, __float_as_uint(run.get(i)) & INT32_MAX);
  });
  amax = __reduce_max_sync(kAllLanes, amax);
  if (is_long) {
    if (lane_index() == 0) warp_amaxes[threadIdx.x / kWarpSize] = amax;
    __syncthreads();
    const bool has_warp = lane_index() * kWarpSize < threads_per_row;
    amax = __reduce_max_sync(kAllLanes, has_warp ? warp_amaxes[lane_index()] : 0);
  }

  const Fp8RowRule rule(__uint_as_float(amax));
  if (first == 0) static_cast<float*>(c.scales.data)[row] = rule.scale;
  for_each_run([&](const auto& run, int64_t offset) {
    Vector<DType::kE4M3, kRunLength> codes;
#pragma unroll
    for (int word = 0; word < codes.kWords; ++word) {
      float scaled[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) scaled[i] = rule.apply(run.get(4 * word + i));
      codes.words[word] = amax < kInfinityBits ? Element<DType::kE4M3>::encode_word(scaled) : 0;
    }
    codes.store(c.values, offset);
  });
}

auto loaded_kernel(const Matrix& dense) {
  void (*kernel)(Conversion, int, int);
  with_dense_layout(
      dense, [&](auto type, auto) { kernel = load_kernel<quantize_rows_kernel<type.value>>(); });
  return kernel;
}

}  // namespace

void load_quantize_rows(const Conversion& c) { loaded_kernel(c.dense); }

void launch_quantize_rows(const Conversion& c, cudaStream_t stream) {
  // A few rows leave most SMs idle, and then one run for each thread is quickest.
  const int runs_each = c.dense.rows <= sm_count() ? 1 : kHeldRuns;
  const int warps = ceil_div(c.dense.cols, runs_each * kRunLength * kWarpSize);
  const int threads_per_row = std::clamp(warps, 1, kMaxThreads / kWarpSize) * kWarpSize;
  const int threads = threads_per_row > kWarpSize ? threads_per_row : kThreadsForShortRows;
  const int blocks = ceil_div(c.dense.rows, threads / threads_per_row);
  launch_kernel(loaded_kernel(c.dense), {dim3(blocks), threads, stream}, c, threads_per_row,
                c.dense.rows);
}

}  // namespace jaxgemm
