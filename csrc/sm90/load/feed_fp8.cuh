// Widens int4 rows of B to FP8 in registers, exactly. One scale remains for each row and k-tile.
//
// A wgmma takes a run of 32. From a thread it wants the four elements from 4 * (lane % 4), and the
// four 16 further on. `prepare` has put those in two words: see jaxgemm/_arrays/nibbles.py.
//
// Where FP8 cannot hold a k-tile's weights under one scale, the k-tile takes several rounds, each
// of which multiplies a part of them. A reader has a `Type`, a `kUnit` that multiplies the
// accumulators at the end, and:
//   start_k_tile(k_tile, loaded, copied)  returns the rounds that the warpgroup needs
//   start_round(round, rounds)            returns the scales of the upper and the lower row
//   read(run, registers)                  gives one wgmma's operand
#pragma once

#include "sm90/load/feed_weights.cuh"

namespace jaxgemm::sm90 {

class WarpgroupVote {
 public:
  JAXGEMM_DEVICE bool any(bool value) const {
    uint32_t any;
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p;}"
        : "=r"(any)
        : "r"(int{value}), "r"(barrier_), "n"(kGroupSize));
    // This tells ptxas that the answer is the same in every lane.
    return __any_sync(kAllLanes, any);
  }

 private:
  static constexpr int kFirstBarrier = 11;  // Slices meet at those before it.

  const uint32_t barrier_ = uniform(kFirstBarrier + threadIdx.x / kGroupSize);
};

template <class Rows, bool kInterleaved>
class NibbleQuads : public NibbleRows<Rows, kScaleBlock> {
 public:
  JAXGEMM_DEVICE explicit NibbleQuads(int down)
      : NibbleQuads::NibbleRows(down, kInterleaved ? lane_index() % 2 * 8 : lane_index() % 4 * 2) {}
};

// Each of a thread's two interleaved words holds four pairs. The thread takes the pair that this
// returns, and the one two places after it.
JAXGEMM_DEVICE int first_pair() { return lane_index() % 4 / 2; }

// Read as the bits of an E4M3 number, the integers 0 to 16 are that many times 2^-9.
template <class Rows, int kRows, bool kInterleaved>
class Int4Widener {
 public:
  using Type = cute::float_e4m3_t;
  static constexpr float kUnit = 0x1p9f;

  JAXGEMM_DEVICE Int4Widener(const Params& params, const Tile& tile, int down)
      : params_(params),
        scales_(params, tile, down),
        zero_points_(params.b_zero_points, params, tile, down),
        nibbles_(down) {}

  // A zero point may lie outside the codes' range. The first round then subtracts its remainder
  // modulo 16, and a second round subtracts the rest.
  JAXGEMM_DEVICE int start_k_tile(int k_tile, const uint8_t* rows, const uint8_t* buffers) {
    nibbles_.start_k_tile(rows);
    scales_.start_k_tile(k_tile, buffers);
    unsigned_[0] = unsigned_[1] = 8;
    if (!params_.b_zero_points.scales) return 1;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      unsigned_[lower] +=
          int8_t(zero_points_.read(k_tile, buffers + kRows * SmemBuffer<4>::kBytes, lower));
    }
    return 1 + vote_.any((unsigned_[0] | unsigned_[1]) >> 4);
  }

  JAXGEMM_DEVICE float2 start_round(int round, int) {
    mask_ = round ? 0 : all_four(0xF);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      taken_[lower] =
          all_four(round ? (unsigned_[lower] >> 4) + kFlip : unsigned_[lower] % 16u + 16);
    }
    const float2 scales = scales_.of_run(0);
    return round ? float2{16 * scales.x, 16 * scales.y} : scales;
  }

  JAXGEMM_DEVICE void read(int run, uint32_t (&registers)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2, half = i / 2;
      uint32_t bytes;
      if constexpr (kInterleaved) {
        const uint2 words = nibbles_.template read<uint2>(run, lower);
        bytes = __byte_perm(words.x, words.y, half ? 0x7531 : 0x6420) >> 4 * first_pair();
      } else {
        const uint32_t four = nibbles_.template read<uint16_t>(run, lower, 8 * half);
        bytes = __byte_perm(four, four >> 4, 0x5140);
      }
      const uint32_t codes = masked_and_flipped(bytes, mask_, all_four(kFlip));
      const uint32_t signs = taken_[lower] + all_four(0x80) - codes;
      registers[i] = __vabsdiffu4(codes, taken_[lower]) | (signs & all_four(0x80));
    }
  }

 private:
  using Nibbles = NibbleQuads<Rows, kInterleaved>;
  static constexpr uint32_t kFlip = 0x18;  // XOR with this makes a code unsigned, and adds 16.

  const Params& params_;
  KTileScales<Rows> scales_;
  const KTileWords<Rows> zero_points_;
  Nibbles nibbles_;
  const WarpgroupVote vote_;
  int unsigned_[2];  // These are the zero points, shifted to go with unsigned codes.
  uint32_t mask_, taken_[2];
};

template <int kRows, class RowOrder = PlainRows>
struct WideningFeed {
  using Rows = RowOrder;
  static constexpr int kCopiedRowBytes = 2 * SmemBuffer<4>::kBytes;

  static void check(const GemmProblem& p) {
    const bool known = p.b.dtype == DType::kI4 && p.b_scale_cols >= kScaleBlock;
    check_weights(p, DType::kE4M3, known && p.a_scale_cols == kScaleBlock, "int4",
                  /*takes_a_scales=*/true);
  }

  template <class F>
  static JAXGEMM_DEVICE void with_buffers(const Params&, F&& body) {
    body(SmemBuffers<SmemBuffer<4>, SmemBuffer<1>>{});
  }

  template <class F>
  static JAXGEMM_DEVICE void with_reader(const Params& params, const Tile& tile, int down,
                                         F&& body) {
    with_constant(params.b_interleaved, [&](auto interleaved) {
      body(Int4Widener<Rows, kRows, interleaved>(params, tile, down));
    });
  }
};

}  // namespace jaxgemm::sm90
