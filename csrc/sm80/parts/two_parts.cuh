// The portable mainloop for operands in two f16 parts. It makes three products from one load of the
// four parts, and sums them as product/promotion.cuh describes.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "product/promotion.cuh"
#include "sm80/launch.cuh"

namespace jaxgemm::parts {

// A k-tile has four runs: a high one, its low one, and two more of those.
constexpr int kRuns = 4, kTileK = kRuns / 2 * kPartRun;
constexpr int kLineBytes = 128, kUnitBytes = 16, kUnitsPerLine = kLineBytes / kUnitBytes;
constexpr int kUnitElements = kUnitBytes / 2, kLineElements = kLineBytes / 2;

// One operand's part of a stage, in lines whose units are permuted to spread a column over the
// banks. If it is K-major, a line holds one row's k-tile. Otherwise a line holds one position of K
// for 64 rows, and 64 lines hold those rows' k-tile.
template <int kRows, int kThreads, bool kMnMajor>
class OperandTile {
 public:
  static constexpr int kBytes = kRows * kLineBytes;

  // The warp reads 32 rows of the tile, from `warp_row` on. An MN-major operand may start in the
  // middle of a run, as a group along K does.
  JAXGEMM_DEVICE OperandTile(const Matrix& m, BatchIndex batch, int first_row, int row_end,
                             int warp_row, KRange range)
      : stride_(kMnMajor ? m.col_stride : m.row_stride) {
    const int line = threadIdx.x / kUnitsPerLine;
    const int in_line = threadIdx.x % kUnitsPerLine * kUnitElements;
    const int row = first_row + (kMnMajor ? in_line : line), along_k = kMnMajor ? line : in_line;
    const int run = along_k / kPartRun, k = range.begin + run / 2 * kPartRun + along_k % kPartRun;
    source_ = m.at<const __half>(batch, row, position_of_high_part(k) + run % 2 * kPartRun);
    rows_left_ = row_end - row;
    depth_left_ = range.end - k;
    const int lane = lane_index(), in_slab = warp_row % kLineElements;
    first_read_ = kMnMajor ? offset(warp_row - in_slab + lane / 16 * 8 + lane % 8,
                                    in_slab / kUnitElements + lane / 8 % 2)
                           : offset(warp_row + lane % 16, lane / 16);
  }

  // Starts to copy the next k-tile, with zeros past the operand's ends.
  JAXGEMM_DEVICE void request(uint32_t stage) {
    uint8_t* target = sm80::shared_memory() + stage +
                      offset(threadIdx.x / kUnitsPerLine, threadIdx.x % kUnitsPerLine);
    const int64_t stride = opaque(stride_);
#pragma unroll
    for (int line = 0; line < kRows; line += kLinesAtOnce) {
      const int along_k = kMnMajor ? line % kLineElements : 0, row = line - along_k;
      cutlass::arch::cp_async_zfill<kUnitBytes, cutlass::arch::CacheOperation::Global>(
          target + line * kLineBytes, source_ + (kMnMajor ? along_k * stride + row : row * stride),
          row < rows_left_ && along_k / 2 < depth_left_);
    }
    source_ += kRuns * kPartRun * (kMnMajor ? stride : 1);
    depth_left_ -= kTileK;
  }

  // Reads one run of the warp's rows, as mma takes them. Each 16 rows give the upper and the lower
  // rows of the run's first half, and then those of its second.
  JAXGEMM_DEVICE void read(uint32_t (&words)[2][4], uint32_t stage, int run) const {
    using Load = std::conditional_t<kMnMajor, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int along_line = kMnMajor ? i : run, across_lines = kMnMajor ? run : i;
      const uint32_t at =
          ((stage + first_read_) ^ along_line * 2 * kUnitBytes) + across_lines * 16 * kLineBytes;
      Load::copy(*reinterpret_cast<const cute::uint128_t*>(sm80::shared_memory() + at), words[i][0],
                 words[i][1], words[i][2], words[i][3]);
    }
  }

 private:
  static constexpr int kLinesAtOnce = kThreads / kUnitsPerLine;
  static_assert(kLinesAtOnce == 2 * kPartRun);  // So a thread copies only high parts, or only low.

  static JAXGEMM_DEVICE int offset(uint32_t line, int unit) {
    return line * kLineBytes + (unit ^ line % kUnitsPerLine) * kUnitBytes;
  }

  const int64_t stride_;
  const __half* source_;
  int rows_left_, depth_left_;
  uint32_t first_read_;
};

// Adds the product of 16 rows and some columns over one run.
template <int kCount>
JAXGEMM_DEVICE void add_product(float (&accum)[kCount], const uint32_t (&a)[4],
                                const uint32_t (&b)[kCount / 8][4]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    float* s = accum + i;
    const uint32_t* cols = b[i / 8] + i / 4 % 2;
    cute::SM80_16x8x16_F32F16F16F32_TN::fma(s[0], s[1], s[2], s[3], a[0], a[1], a[2], a[3], cols[0],
                                            cols[2], s[0], s[1], s[2], s[3]);
  }
}

template <class Config, bool kAMnMajor, bool kBMnMajor>
JAXGEMM_DEVICE void multiply_two_parts(const sm80::Params& params, const Tile& tile, int warp,
                                       typename Config::Accumulators& total) {
  using A = OperandTile<Config::kRows, Config::kThreads, kAMnMajor>;
  using B = OperandTile<Config::kCols, Config::kThreads, kBMnMajor>;
  constexpr int kStages = Config::kStages, kFragments = Config::kFragments;
  KRange range = tile.k_range;
  if (params.groups.axis != Groups::Axis::kDepth) range.end /= 2;  // It has counted both parts.
  const int k_tiles = ceil_div(range.size(), kTileK);
  A a_tiles(params.a, tile.batch, tile.row, tile.row_end,
            warp % Config::kWarpsDown * kFragments * kFragmentRows, range);
  B b_tiles(params.b, tile.batch, tile.col, params.b.rows,
            warp / Config::kWarpsDown * Config::kWarpCols, range);
  const auto stage_of = [](uint32_t k_tile) { return k_tile % kStages * (A::kBytes + B::kBytes); };
  const auto request = [&](int k_tile) {
    a_tiles.request(stage_of(k_tile));
    b_tiles.request(stage_of(k_tile) + A::kBytes);
    cutlass::arch::cp_async_fence();
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < kStages; ++k_tile) request(k_tile);

  // The registers hold a k-tile's two pairs of runs. One is read while the other is multiplied.
  uint32_t a[kRuns][kFragments][4], b[kRuns][Config::kWarpCols / 16][4];
  const auto read_pair = [&](int k_tile, int high) {
#pragma unroll
    for (int run = high; run < high + 2; ++run) {
      a_tiles.read(a[run], stage_of(k_tile), run);
      b_tiles.read(b[run], stage_of(k_tile) + A::kBytes, run);
    }
  };
  typename Config::Accumulators section = {}, correction = {};
  // Each pair's high product goes straight to the CUDA cores, which saves the registers of a sum.
  const auto multiply_pair = [&](int high) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      float partial[Config::kWarpCols / 2] = {};
      add_product(partial, a[high][i], b[high]);
      add_product(correction[i], a[high][i], b[high + 1]);
      add_product(correction[i], a[high + 1][i], b[high]);
      add_to(section[i], partial);
    }
  };
  cutlass::arch::cp_async_wait<kStages - 1>();
  __syncthreads();
  read_pair(0, 0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    read_pair(k_tile, 2);
    multiply_pair(0);
    cutlass::arch::cp_async_wait<kStages - 2>();
    __syncthreads();
    read_pair(k_tile + 1, 0);
    request(k_tile + kStages);
    multiply_pair(2);
    // With twice the additions, a section is half as long.
    if ((k_tile + 1) % (kSectionLength / kTileK / 2) != 0 && k_tile + 1 < k_tiles) continue;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      add_to(section[i], correction[i], 1 / kLowPartGain);
      carry_over(total[i], section[i]);
#pragma unroll
      for (float& sum : correction[i]) sum = 0;
    }
  }
  cutlass::arch::cp_async_wait<0>();
}

}  // namespace jaxgemm::parts
