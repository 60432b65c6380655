// The portable GEMM kernel: CUTLASS's multistage mainloop (cp.async and mma.sync), one tile for
// each block, with the tile order and the fusion that the Hopper kernels use.
#pragma once

#include <cutlass/gemm/threadblock/default_mma.h>

#include "common/device.h"
#include "epilogue/fusion.cuh"
#include "product/gemm.h"
#include "product/tile_scheduler.h"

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

namespace jaxgemm::sm80 {

// sm_86 and sm_89 have the least. No test on a larger GPU would notice an excess.
constexpr int kMaxSharedBytes = 99 * 1024;

struct Params {
  Matrix a, b;
  Output output;
  TileScheduler scheduler;
};

// A Config is one of families.cuh.
template <class Config, class Element, bool kAMnMajor, bool kBMnMajor>
struct Mainloop {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  static constexpr int kAlignment =
      sizeof(Element) == 8 || !Config::kAligned ? 1 : 16 / sizeof(Element);
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      Element, std::conditional_t<kAMnMajor, ColumnMajor, RowMajor>, kAlignment, Element,
      std::conditional_t<kBMnMajor, RowMajor, ColumnMajor>, kAlignment, typename Config::Sum,
      RowMajor, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, typename Config::Tile,
      typename Config::Warp, typename Config::Instruction, Config::kStages,
      typename Config::Operator>::ThreadblockMma;
  static_assert(sizeof(typename Mma::SharedStorage) <= Config::kSharedBytes);

  static JAXGEMM_DEVICE void multiply(const Params& params, const TileOrigin& tile, int warp,
                                      typename Mma::FragmentC& sums) {
    extern __shared__ __align__(128) uint8_t shared[];
    using A = typename Mma::IteratorA;
    using B = typename Mma::IteratorB;
    const Matrix &a = params.a, &b = params.b;
    const A a_tiles(typename A::Layout(kAMnMajor ? a.col_stride : a.row_stride),
                    a.at<Element>(tile.batch), {a.rows, a.cols}, threadIdx.x, {tile.row, 0});
    const B b_tiles(typename B::Layout(kBMnMajor ? b.col_stride : b.row_stride),
                    b.at<Element>(tile.batch), {b.cols, b.rows}, threadIdx.x, {0, tile.col});
    Mma mma(*reinterpret_cast<typename Mma::SharedStorage*>(shared), threadIdx.x, warp,
            threadIdx.x % 32);
    mma(ceil_div(a.cols, Config::Tile::kK), sums, a_tiles, b_tiles, sums);
  }
};

// Neighbours in a row leave together where they can, which for 16 bits halves the stores.
template <class Sum, int kCount>
JAXGEMM_DEVICE void store(Sum (&sums)[kCount], const Matrix& out, const FragmentPlace& place) {
  if (std::is_same_v<Sum, double> || !is_half(out.dtype) || out.col_stride != 1 ||
      out.cols % 2 != 0) {
    return store_fragment(sums, out, place);
  }
  auto* first = out.at<uint16_t>(place.batch, place.own_row(), place.own_col());
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const uint32_t pair = out.dtype == DType::kBF16 ? pack_pair<DType::kBF16>(sums[i], sums[i + 1])
                                                    : pack_pair<DType::kF16>(sums[i], sums[i + 1]);
    uint16_t* target = first + place.down(i) * out.row_stride + place.across(i);
    if (place.holds(i)) *reinterpret_cast<uint32_t*>(target) = pair;
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads)
    gemm_kernel(const __grid_constant__ Params params) {
  using Sum = typename Config::Sum;
  using Warp = typename Config::Warp;
  constexpr int kFragments = Warp::kM / kFragmentRows, kCount = Warp::kN / 2;
  const TileOrigin tile = params.scheduler.origin(blockIdx.x);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);

  cutlass::Array<Sum, kFragments * kCount> sums;
  sums.clear();
  Config::with_element(params.a.dtype, [&](auto zero) {
    with_constant(params.a.col_stride != 1, [&](auto a_mn_major) {
      with_constant(params.b.col_stride != 1, [&](auto b_mn_major) {
        Mainloop<Config, decltype(zero), a_mn_major, b_mn_major>::multiply(params, tile, warp,
                                                                           sums);
      });
    });
  });

  // CUTLASS interleaves a warp's fragments, four sums at a time. Each round takes the first, and
  // moves the others up.
  constexpr int kWarpsDown = Config::Tile::kM / Warp::kM;
  const Matrix& out = params.output.out;
  FragmentPlace place{tile.batch, tile.row + warp % kWarpsDown * Warp::kM,
                      tile.col + warp / kWarpsDown * Warp::kN, out.rows, out.cols};
#pragma unroll 1
  for (int round = 0; round < kFragments; ++round, place.row += kFragmentRows) {
    Sum fragment[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) fragment[i] = sums[i / 4 * 4 * kFragments + i % 4];
#pragma unroll
    for (int i = 0; i + 4 < kFragments * kCount; ++i) sums[i] = sums[i + 4];
    fuse(fragment, params.output, place);
    store(fragment, out, place);
  }
}

template <class Config>
void check(const GemmProblem& p, const Schedule& schedule) {
  check_problem(p);
  require(Config::takes(p.a.dtype) && p.a.dtype == p.b.dtype && p.a.cols == p.b.cols &&
              !p.a_scales && !p.b_scales && !p.row_mask && p.groups.axis == Groups::Axis::kNone,
          "this kernel multiplies plain operands of its own type with the same K, not ", p.a,
          " and ", p.b);
  for (const Matrix* operand : {&p.a, &p.b}) {
    require(!Config::kAligned || has_aligned_lines(*operand), "the contiguous axis of ", *operand,
            " must be padded to a multiple of 16 bytes");
  }
  require(schedule.cluster_m == 1 && schedule.cluster_n == 1 && schedule.splits == 1,
          "this kernel has no clusters, and does not split K");
  check_tiles(p, schedule, Config::Tile::kM, Config::Tile::kN);
}

template <class Config>
GemmKernel describe_kernel(std::string_view name) {
  static_assert(Config::kSharedBytes <= kMaxSharedBytes);
  static constexpr auto load = [] {
    load_kernel<gemm_kernel<Config>, Config::kOldestGpu>(Config::kSharedBytes);
  };
  return {name, check<Config>, load,
          [](const GemmProblem& p, const Schedule& schedule, cudaStream_t stream) {
            load();
            const TileScheduler scheduler(p.out, Config::Tile::kM, Config::Tile::kN, schedule.band);
            launch_kernel(gemm_kernel<Config>,
                          {dim3(scheduler.count()), Config::kThreads, stream, Config::kSharedBytes},
                          Params{p.a, p.b, {p.out, p.fusion}, scheduler});
          }};
}

}  // namespace jaxgemm::sm80
