// The mainloop behind each family of the kernel table.
#pragma once

#include "sm90/gemm_kernel.cuh"
#include "sm90/load/feed_skewed.cuh"
#include "sm90/load/feed_tf32.cuh"
#include "sm90/load/feed_weights.cuh"
#include "sm90/mainloop/half.cuh"
#include "sm90/mainloop/pingpong.cuh"
#include "sm90/mainloop/promoted.cuh"
#include "sm90/mainloop/register.cuh"

namespace jaxgemm::sm90::family {

template <int kRows, int kCols>
using half = HalfMainloop<TileShape<kRows, kCols>>;

template <int kRows, int kCols>
using half_swapped = HalfMainloop<TileShape<kRows, kCols, /*kSwapsOperands=*/true>>;

template <int kRows, int kCols>
using pingpong = PingPongMainloop<kRows, kCols>;

template <int kRows, int kCols>
using fp8 = PromotedMainloop<cute::float_e4m3_t, Scaling::kNone, kRows, kCols>;

template <int kRows, int kCols>
using fp8_block = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols>;

template <int kRows, int kCols>
using fp8_rows = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerColumn, kRows, kCols>;

template <int kRows, int kCols>
using bf16_rows = PromotedMainloop<cute::bfloat16_t, Scaling::kPerColumn, kRows, kCols>;

template <int kRows, int kCols>
using tf32 = RegisterMainloop<Tf32Feed, kRows, kCols>;

template <int kRows, int kCols>
using half_skewed = RegisterMainloop<SkewedFeed<2>, kRows, kCols>;

template <int kRows, int kCols>
using tf32_skewed = RegisterMainloop<SkewedFeed<4>, kRows, kCols>;

// With few rows, decoding sets the pace. Four consumers then hide each other's latencies, and FP4
// spreads a step's overhead over twice the weights.
template <int kRows, int kCols>
using weights4 = RegisterMainloop<WeightFeed<4, kRows <= 32 ? 256 : 128>, kRows, kCols,
                                  kRows <= 16 ? 256 / kCols : 1>;

template <int kRows, int kCols>
using weights8 = RegisterMainloop<WeightFeed<8>, kRows, kCols, kRows <= 32 ? 256 / kCols : 1>;

}  // namespace jaxgemm::sm90::family
