// Multiplies a few rows of bf16 by int4 in blocks of 128 or more. The operands swap sides. A block
// has fewer sums than weights, so its scale multiplies those, which halves the 16-bit arithmetic.
#pragma once

#include "formats/integer_block.cuh"
#include "sm90/load/weight_scales.cuh"
#include "sm90/mainloop/slices.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// A quad of lanes shares two rows. Each lane reads one row's scale and zero point for one block of
// a k-tile, and fetches the others from its neighbours.
template <class RowOrder, int kBlocks, int kCols>
class CoarseScales {
 public:
  using Rows = RowOrder;
  using Buffer = SmemBuffer<4>;
  static constexpr int kCopiedRowBytes = 2 * Buffer::kBytes;

  template <class F>
  static JAXGEMM_DEVICE void with_buffers(const Params&, F&& body) {
    body(SmemBuffers<Buffer, Buffer>{});
  }

  JAXGEMM_DEVICE CoarseScales(const Params& params, const Tile& tile, int down)
      : params_(params),
        row_(Rows::first(down) + lane_index() / 4 + lane_index() % 2 * Rows::kLower),
        scales_(place_in(params.b_scales, tile, 0)),
        zero_points_(place_in(params.b_zero_points, tile, kCols)) {}

  JAXGEMM_DEVICE void start_k_tile(int k_tile, const uint8_t* buffers) {
    const ScaleParams &scales = params_.b_scales, &zero_points = params_.b_zero_points;
    const uint32_t at = scales_.at(scales, k_tile);
    const uint32_t word = *reinterpret_cast<const uint32_t*>(buffers + at / 4 * 4);
    scale_ = decode_wide_scale(word >> at % 4 * 8, scales.scales.dtype);
    offset_ = integer_offset<4>(
        zero_points.scales ? int8_t(buffers[zero_points_.at(zero_points, k_tile)]) : 0);
  }

  JAXGEMM_DEVICE float scale(int block, int lower) const { return fetch(scale_, block, lower); }

  JAXGEMM_DEVICE CenteredBlock centered(int block, int lower) const {
    return {__high2bfloat162(bit_cast<__nv_bfloat162>(fetch(offset_, block, lower)))};
  }

 private:
  struct Place {
    uint32_t own, skew;

    JAXGEMM_DEVICE uint32_t at(const ScaleParams& array, int k_tile) const {
      return own + (skew + k_tile * array.k_tile_bytes) % Buffer::kPiece;
    }
  };

  JAXGEMM_DEVICE Place place_in(const ScaleParams& array, const Tile& tile, int first_row) const {
    const int block = lane_index() % 4 / 2 % kBlocks;
    return {in_register((first_row + row_) * Buffer::kBytes + block * array.k_tile_bytes / kBlocks),
            in_register(Rows::offset(array, params_, tile, row_) +
                        tile.k_range.begin * array.k_tile_bytes)};
  }

  static JAXGEMM_DEVICE float fetch(float own, int block, int lower) {
    return __shfl_sync(kAllLanes, own, 2 * block + lower, 4);
  }

  const Params& params_;
  const int row_;
  const Place scales_, zero_points_;
  float scale_, offset_;
};

template <class Rows, int kDepth, int kRows, int kCols, int kSlices>
class CoarseMainloop : public TileShape<kRows, kCols, /*kSwapsOperands=*/true, kSlices> {
  static constexpr int kBlocks = kDepth / kScaleBlock, kRunsPerBlock = kScaleBlock / 32;
  using Scales = CoarseScales<Rows, kBlocks, kCols>;
  using Nibbles = NibbleRows<Rows, kDepth>;

 public:
  using Shape = TileShape<kRows, kCols, true, kSlices>;
  using Stage =
      StageLayout<kRows * kDepth * 2, kCols * kDepth / 2, kCols * Scales::kCopiedRowBytes>;
  using Copier = WeightScaleWriter<Scales, Stage, kCols>;
  static constexpr int kTileK = kDepth;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kIsPlain = false;

  static void check(const GemmProblem& p) {
    check_weights(p, DType::kBF16, p.b.dtype == DType::kI4 && p.b_scale_cols >= kScaleBlock,
                  "coarsely scaled int4");
  }

  JAXGEMM_DEVICE CoarseMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, 0, Shape::slice_of(warp)),
        slice_(params, warp),
        first_b_(uniform(shared_memory() + kHeaderBytes + Stage::kABytes)),
        down_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& accum, const Tile& tile, int k_tiles) {
#pragma unroll
    for (float& sum : accum[0]) sum = 0;
    if (slice_.first_k_tile() < k_tiles) {
      with_constant(params_.b_interleaved,
                    [&](auto interleaved) { sum_k_tiles<interleaved>(accum[0], tile, k_tiles); });
    }
    slice_.end_tile(accum[0], k_tiles);
  }

 private:
  // The other slices keep the tensor cores busy while this one waits for the end of its k-tile.
  template <bool kInterleaved>
  JAXGEMM_DEVICE void sum_k_tiles(typename Shape::Fragment& accum, const Tile& tile, int k_tiles) {
    Scales scales(params_, tile, down_);
    Nibbles nibbles = kInterleaved ? Nibbles(down_) : Nibbles(down_, lane_index() % 4);
    int k_tile = slice_.first_k_tile();
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      const uint8_t* rows = first_b_ + stage * Stage::kBytes;
      nibbles.start_k_tile(rows);
      scales.start_k_tile(k_tile, rows + kCols * kDepth / 2);
      typename Shape::Fragment partials[kBlocks];
      multiply_k_tile<kInterleaved>(nibbles, scales, stage, partials);
      reader_.release(stage);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        pin(partials[block]);
        const float two[] = {scales.scale(block, 0), scales.scale(block, 1)};
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) accum[i] += partials[block][i] * two[i / 2 % 2];
      }
    } while ((k_tile += kSlices) < k_tiles);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) accum[i] *= kIntegerUnit;
  }

  // Two sets of registers take turns, so that one run is decoded while another is multiplied.
  template <bool kInterleaved>
  JAXGEMM_DEVICE void multiply_k_tile(const Nibbles& nibbles, const Scales& scales, int stage,
                                      typename Shape::Fragment (&partials)[kBlocks]) const {
    uint32_t words[2 * Nibbles::kRuns];
    if constexpr (kInterleaved) nibbles.load_words(words);
    CenteredBlock blocks[2 * kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) blocks[i] = scales.centered(i / 2, i % 2);
    Part<2> registers[2];
#pragma unroll
    for (int run = 0; run < Nibbles::kRuns; ++run) {
      const int block = run / kRunsPerBlock;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int lower = i / 4, pair = i % 4;
        const CenteredBlock& own = blocks[2 * block + lower];
        pair_register(registers[run % 2], 0, pair, lower) =
            kInterleaved
                ? own.interleaved_pair(words[2 * run + lower], pair)
                : own.pair_of_nibbles(nibbles.template read<uint8_t>(run, lower, 4 * pair));
      }
#pragma unroll
      for (auto& four : registers[run % 2]) pin(four);
      cute::warpgroup_arrive();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int mma = 2 * run + half;
        const OperandTile<cute::bfloat16_t> smem_row(reader_.a_address(stage),
                                                     mma / kMmasPerSmemRow * kRows);
        issue_from_registers<cute::bfloat16_t>(registers[run % 2][half], smem_row,
                                               mma % kMmasPerSmemRow, partials[block],
                                               mma % (2 * kRunsPerBlock) > 0);
      }
      cute::warpgroup_commit_batch();
      run + 1 < Nibbles::kRuns ? cute::warpgroup_wait<1>() : cute::warpgroup_wait<0>();
    }
  }

  const Params& params_;
  StageReader<Stage, kSlices> reader_;
  Slice<Shape> slice_;
  const uint8_t* const first_b_;
  const int down_;
};

}  // namespace jaxgemm::sm90
