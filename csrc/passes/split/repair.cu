// Computes again, from the float32 operands, the elements of a result that the guard made NaN.
//
// It multiplies as the portable kernels do, which read any layout. It computes whole tiles, but
// stores only those elements. So no element depends on which others were doubtful, even where a
// tile holds rows of several batch elements.
#include "passes/split/route.h"
#include "product/promotion.cuh"
#include "sm80/families.cuh"

namespace jaxgemm::split {
namespace {

using Tf32 = sm80::family::tf32<128, 128>;
using Float32 = sm80::family::f32<128, 64>;

constexpr int kBand = 8;

template <class Config>
JAXGEMM_DEVICE bool holds_nan(const Matrix& out, const Tile& tile) {
  const int col = tile.col + threadIdx.x % Config::kCols;
  const int row_end = col < out.cols ? min(tile.row + Config::kRows, tile.row_end) : 0;
  bool found = false;
  with_element<float>(out.dtype, [&](auto zero) {
#pragma unroll 16
    for (int row = tile.row + threadIdx.x / Config::kCols; row < row_end;
         row += Config::kThreads / Config::kCols) {
      found |= isnan(static_cast<float>(*out.at<decltype(zero)>(tile.batch, row, col)));
    }
  });
  return __syncthreads_or(found);
}

// Full float32 sums K in sections, so that its error does not grow with K. CUTLASS would take a
// ragged k-tile first, which would misalign the others, so that one is a section of its own.
template <class Config>
JAXGEMM_DEVICE void multiply(const sm80::Params& params, Tile tile, int warp,
                             typename Config::Accumulators& total) {
  constexpr bool kCarries = std::is_same_v<Config, Float32>;
  typename Config::Accumulators section = {};
  const int end = tile.k_range.end;
#pragma unroll 1
  for (int k = tile.k_range.begin; k < end; k = tile.k_range.end) {
    const int length = kCarries ? min(end - k, kSectionLength) : end - k;
    tile.k_range = {k, k + length - (length > Config::kTileK ? length % Config::kTileK : 0)};
    sm80::multiply<Config, float>(params, tile, warp, kCarries ? section : total);
    __syncthreads();
#pragma unroll
    for (int i = 0; kCarries && i < Config::kFragments; ++i) carry_over(total[i], section[i]);
  }
}

// Of a symmetric result it stores the lower triangle, and that triangle's mirror image. A complex
// sum with an infinite term stays NaN, as it is in JAX.
template <int kCount>
JAXGEMM_DEVICE void store_over_nan(float (&accum)[kCount], const Matrix& out,
                                   const FragmentPlace& place, bool symmetric, bool is_complex) {
  const int64_t to_image = out.col_stride - out.row_stride;
  int index = 0;
  for_each_element(accum, out, place, [&](float sum, auto* target, bool inside) {
    const int below = place.own_row() + place.down(index) - place.own_col() - place.across(index);
    ++index;
    if (!inside || (symmetric && below < 0) || !isnan(static_cast<float>(*target))) return;
    if (is_complex && isinf(sum)) return;
    *target = sum;
    if (symmetric) target[below * to_image] = sum;
  });
}

// The grid is small and loops, so that it ends at once if it has nothing to do.
template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    repair_kernel(const __grid_constant__ sm80::Params params, const uint32_t* doubted,
                  bool is_complex) {
  await_earlier_kernels();
  if (__ldcg(doubted) == 0) return;
  const Matrix& out = params.output.out;
  const int warp = warp_index();
#pragma unroll 1
  for (int index = blockIdx.x; index < params.scheduler.count(); index += gridDim.x) {
    Tile tile;
    if (!sm80::place(params, tile, index) || tile.blank || !holds_nan<Config>(out, tile)) continue;
    typename Config::Accumulators accum = {};
    multiply<Config>(params, tile, warp, accum);
    const FragmentPlace first = sm80::first_place<Config>(params, tile, warp);
    sm80::for_each_fragment(accum, Config::kFragments, first, [&](auto& fragment, const auto& at) {
      fuse(fragment, params.output, at);
      store_over_nan(fragment, out, at, params.symmetric, is_complex);
    });
  }
}

template <class Config>
auto loaded_kernel() {
  return load_kernel<repair_kernel<Config>>(Config::kSharedBytes);
}

template <class Config>
void launch(const Route& route, cudaStream_t stream) {
  Schedule schedule;
  schedule.band = kBand;
  GemmProblem problem = route.original;
  problem.a = route.a.aligned(), problem.b = route.b.aligned();
  check_tiles(problem, schedule, Config::kRows, Config::kCols);
  const auto params = Config::params(problem, schedule);
  launch_repack(route.a.aligning(), route.shares_workspace() ? Repack{} : route.b.aligning(),
                stream, route.doubted);
  // With an odd number of blocks, a row or a column of tiles spreads over many of them.
  const dim3 grid(std::min(params.scheduler.count(), 2 * sm_count() - 1));
  launch_kernel(loaded_kernel<Config>(),
                {grid, Config::kThreads, stream, Config::kSharedBytes, Start::kEarly}, params,
                static_cast<const uint32_t*>(route.doubted), bool(route.b.real_form));
}

}  // namespace

void load_repair() {
  load_repack();
  load_real_form();
  loaded_kernel<Tf32>();
  loaded_kernel<Float32>();
}

void launch_repair(const Route& route, cudaStream_t stream) {
  for (const Operand& x : {route.a, route.b}) {
    if (x.real_form) launch_real_form(x.real_form, x.values, route.doubted, stream);
  }
  route.part_count == 1 ? launch<Tf32>(route, stream) : launch<Float32>(route, stream);
}

}  // namespace jaxgemm::split
