// The mainloop behind each family of the kernel table.
#pragma once

#include "sm90/gemm_kernel.cuh"
#include "sm90/mainloop_half.cuh"
#include "sm90/mainloop_promoted.cuh"

namespace jaxgemm::sm90::family {

template <int kRows, int kCols, int kVariant>
using half = HalfMainloop<kRows, kCols>;

template <int kRows, int kCols, int kVariant>
using fp8 = PromotedMainloop<cute::float_e4m3_t, Scaling::kNone, kRows, kCols, kVariant>;

template <int kRows, int kCols, int kVariant>
using fp8_block = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols, kVariant>;

template <int kRows, int kCols, int kVariant>
using fp8_rows = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerColumn, kRows, kCols, kVariant>;

template <int kRows, int kCols, int kVariant>
using bf16_rows = PromotedMainloop<cute::bfloat16_t, Scaling::kPerColumn, kRows, kCols, kVariant>;

}  // namespace jaxgemm::sm90::family
