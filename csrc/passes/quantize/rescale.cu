// Multiplies E4M3 elements by their blocks' factors.
#include "common/device.h"
#include "formats/elements.cuh"
#include "passes/quantize/dense_tile.cuh"
#include "passes/quantize/quantize.h"

namespace jaxgemm {
namespace {

constexpr int kThreads = 256;
constexpr int kRunsPerThread = 4;
constexpr int kRunsPerBlock = kRescaleBlock / kRunLength;

using Codec = Element<DType::kE4M3>;
using Run = Vector<DType::kE4M3, kRunLength>;

// In place, a block whose factor is 1 is neither read nor written.
__global__ void __launch_bounds__(kThreads)
    rescale_kernel(const Matrix values, const float* factors, const Matrix out, int64_t runs) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kRunsPerThread + threadIdx.x;
  float own[kRunsPerThread] = {};
  Run codes[kRunsPerThread];
  const auto is_written = [&](int i) {
    return out.data == values.data ? own[i] != 1 : first + i * kThreads < runs;
  };
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    const int64_t run = first + i * kThreads;
    own[i] = run < runs ? __ldg(factors + run / kRunsPerBlock) : 1;
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    if (is_written(i)) codes[i].load(values, (first + i * kThreads) * kRunLength);
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    if (!is_written(i)) continue;
    // f16 holds every product that E4M3 does not round to zero.
    const __half2 factor = __float2half2_rn(own[i]);
    const auto pair = [&](uint32_t two) {
      return Codec::encode_pair(__hmul2_rn(Codec::decode_pair(two), factor));
    };
#pragma unroll
    for (uint32_t& word : codes[i].words) word = pair(word) | pair(word >> 16) << 16;
    codes[i].store(out, (first + i * kThreads) * kRunLength);
  }
}

}  // namespace

void load_rescale() { load_kernel<rescale_kernel>(); }

void launch_rescale(const Rescale& problem, cudaStream_t stream) {
  const auto& [values, factors, out] = problem;
  const int64_t runs = values.total_rows() * values.cols / kRunLength;
  launch_kernel(load_kernel<rescale_kernel>(),
                {dim3(ceil_div(runs, kThreads * kRunsPerThread)), kThreads, stream}, values,
                static_cast<const float*>(factors.data), out, runs);
}

}  // namespace jaxgemm
