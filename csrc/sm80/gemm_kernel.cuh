// The portable kernel for dense operands, on CUTLASS's multistage mainloop (cp.async and mma.sync).
#pragma once

#include <cutlass/gemm/threadblock/default_mma.h>

#include <cfloat>

#include "epilogue/mirror.cuh"
#include "sm80/launch.cuh"

// CUTLASS's own rounding to TF32 makes the largest finite numbers infinite.
template <int kCount, cutlass::FloatRoundStyle kStyle>
struct cutlass::NumericArrayConverter<cutlass::tfloat32_t, float, kCount, kStyle> {
  JAXGEMM_DEVICE Array<tfloat32_t, kCount> operator()(const Array<float, kCount>& source) const {
    Array<tfloat32_t, kCount> rounded;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rounded[i] = tfloat32_t::bitcast(jaxgemm::rounded_to_tf32(__float_as_uint(source[i])));
    }
    return rounded;
  }
};

// Splits a float32 into two TF32 parts. The tensor cores then sum big * big, big * small and
// small * big. CUTLASS's own split gives an infinity a small part of NaN, and an infinite big part
// would meet the other operand's small part, which may be zero. So the infinity goes into the small
// part, which meets only a big one, and the big part stays finite.
//
// The tensor cores cut the small part to TF32. Rounding it could make the largest number overflow.
template <>
struct cutlass::NumericConverterFastF32<cutlass::FloatRoundStyle::round_toward_zero,
                                        cutlass::FloatRoundStyle::round_half_ulp_truncate> {
  JAXGEMM_DEVICE Array<tfloat32_t, 2> operator()(float x) const {
    constexpr uint32_t kTf32Bits = 0xFFFFE000;
    // ANDing this leaves a finite x as it is, and clears one exponent bit of any other. It takes
    // one instruction fewer than a clamp, and those set this kernel's pace.
    const uint32_t finite_bits = __float_as_uint(fmaxf(-fabsf(x), -FLT_MAX));
    const uint32_t big = __float_as_uint(x) & finite_bits & kTf32Bits;
    Array<tfloat32_t, 2> parts;
    parts[0] = tfloat32_t::bitcast(big);
    parts[1] = tfloat32_t::bitcast(__float_as_uint(x - __uint_as_float(big)));
    return parts;
  }
};

namespace jaxgemm::sm80 {

using cutlass::gemm::GemmShape;

// `Config` is one of those in families.cuh. Each warp computes `kFragments` fragments, which in a
// short tile are fewer than its accumulators could hold.
template <class Config, int kFragments, class Element, bool kAMnMajor, bool kBMnMajor>
struct Mainloop {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  static constexpr int kAlignment =
      sizeof(Element) == 8 || !Config::kAligned ? 1 : 16 / sizeof(Element);
  static constexpr int kWarpRows = kFragments * kFragmentRows, kTileK = Config::kTileK;
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      Element, std::conditional_t<kAMnMajor, ColumnMajor, RowMajor>, kAlignment, Element,
      std::conditional_t<kBMnMajor, RowMajor, ColumnMajor>, kAlignment, typename Config::Accum,
      RowMajor, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      GemmShape<Config::kWarpsDown * kWarpRows, Config::kCols, kTileK>,
      GemmShape<kWarpRows, Config::kWarpCols, kTileK>, typename Config::Instruction,
      Config::kStages, typename Config::Operator>::ThreadblockMma;
  static_assert(sizeof(typename Mma::SharedStorage) <= Config::kSharedBytes);

  static JAXGEMM_DEVICE void multiply(const Params& params, const Tile& tile, int warp,
                                      typename Config::Accumulators& accum) {
    using A = typename Mma::IteratorA;
    using B = typename Mma::IteratorB;
    const Matrix &a = params.a, &b = params.b;
    const int first = tile.k_range.begin, depth = tile.k_range.size();
    // Vectors along M may reach into the padding.
    const A a_tiles(typename A::Layout(kAMnMajor ? a.col_stride : a.row_stride),
                    a.at<Element>(tile.batch, 0, first), {kAMnMajor ? a.rows : tile.row_end, depth},
                    threadIdx.x, {tile.row, 0});
    const B b_tiles(typename B::Layout(kBMnMajor ? b.col_stride : b.row_stride),
                    b.at<Element>(tile.batch, 0, first), {depth, b.rows}, threadIdx.x,
                    {0, tile.col});
    Mma mma(*reinterpret_cast<typename Mma::SharedStorage*>(shared_memory()), threadIdx.x, warp,
            lane_index());
    typename Mma::FragmentC own;
    // CUTLASS interleaves a warp's fragments, four accumulators at a time.
    const auto sum = [&](int i) -> auto& {
      return accum[i / 4 % kFragments][i / 4 / kFragments * 4 + i % 4];
    };
#pragma unroll
    for (int i = 0; i < own.size(); ++i) own[i] = sum(i);
    mma(ceil_div(depth, kTileK), own, a_tiles, b_tiles, own);
#pragma unroll
    for (int i = 0; i < own.size(); ++i) sum(i) = own[i];
  }
};

// Each group ends in a tile that is half empty on average, so that one gets a shorter mainloop.
// Returns how many fragments each warp then has.
template <class Config, class Element, bool kAMnMajor, bool kBMnMajor,
          int kFragments = Config::kFragments>
JAXGEMM_DEVICE int multiply(const Params& params, const Tile& tile, int warp,
                            typename Config::Accumulators& accum) {
  if constexpr (Config::kHasShortTiles && !kAMnMajor && kFragments > 1) {
    if (tile.row_end - tile.row <= (kFragments - 1) * Config::kWarpsDown * kFragmentRows) {
      return multiply<Config, Element, kAMnMajor, kBMnMajor, kFragments - 1>(params, tile, warp,
                                                                             accum);
    }
  }
  Mainloop<Config, kFragments, Element, kAMnMajor, kBMnMajor>::multiply(params, tile, warp, accum);
  return kFragments;
}

template <class Config, class Element>
JAXGEMM_DEVICE int multiply(const Params& params, const Tile& tile, int warp,
                            typename Config::Accumulators& accum) {
  const bool b_is_mn_major = params.b.col_stride != 1;
  if (params.a.col_stride != 1) {
    return b_is_mn_major ? multiply<Config, Element, true, true>(params, tile, warp, accum)
                         : multiply<Config, Element, true, false>(params, tile, warp, accum);
  }
  return b_is_mn_major ? multiply<Config, Element, false, true>(params, tile, warp, accum)
                       : multiply<Config, Element, false, false>(params, tile, warp, accum);
}

// Where it can, a quad of lanes exchanges its 16-bit results, so that each lane stores 16 bytes of
// a row.
template <class Accum, int kCount>
JAXGEMM_DEVICE void store(Accum (&accum)[kCount], const Params& params,
                          const FragmentPlace& place) {
  const Matrix& out = params.output.out;
  if (params.symmetric) return store_mirrored(accum, out, place);
  if (std::is_same_v<Accum, double> || !is_half(out.dtype) || out.col_stride != 1 ||
      out.cols % 8 != 0) {
    return store_fragment(accum, out, place);
  }
  const int col = place.col + lane_index() % 4 * 8;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = place.own_row() + 8 * lower;
#pragma unroll
    for (int first = 0; first < kCount; first += 16) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Accum* two = accum + first + 4 * i + 2 * lower;
        words[i] = out.dtype == DType::kBF16 ? pack_pair<DType::kBF16>(two[0], two[1])
                                             : pack_pair<DType::kF16>(two[0], two[1]);
      }
      transpose_in_quad(words);
      if (row < place.row_end && col + 2 * first < place.col_end) {
        *reinterpret_cast<uint4*>(out.at<uint16_t>(place.batch, row, col + 2 * first)) =
            bit_cast<uint4>(words);
      }
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
  Tile tile;
  if (!place(params, tile)) return;
  const int warp = warp_index();

  int fragments = Config::kFragments;
  typename Config::Accumulators accum = {};
  if (tile.k_range.size() > 0) {
    if constexpr (Config::kIsHalf) {
      fragments = params.a.dtype == DType::kBF16
                      ? multiply<Config, cutlass::bfloat16_t>(params, tile, warp, accum)
                      : multiply<Config, cutlass::half_t>(params, tile, warp, accum);
    } else {
      fragments = multiply<Config, typename Config::Accum>(params, tile, warp, accum);
    }
  }

  const FragmentPlace place = first_place<Config>(params, tile, warp, fragments);
  for_each_fragment(accum, fragments, place, [&](auto& fragment, const FragmentPlace& at) {
    if (!tile.blank) fuse(fragment, params.output, at);
    store(fragment, params, at);
  });
}

}  // namespace jaxgemm::sm80
