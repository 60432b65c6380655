// Widens MXFP4 rows of B to E5M2 in registers, and moves each block's scale into its exponents.
// That is exact over a window of 16 scales, which each row places around those of its first k-tile.
#pragma once

#include "sm90/load/feed_fp8.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// A widener decodes a thread's eight codes of a run, in one row. At place p of the window, a code
// of 1 becomes 2^(p - 15) / kUnit. Each word of places, factors or scales in this file has the
// upper row's in its low half, and the lower row's in its high half.

// E5M2 is the top byte of f16, so one multiplication in f16 shifts two codes.
class InterleavedWidener {
 public:
  static constexpr float kUnit = 0.5f;
  static constexpr uint32_t kMagnitudes = both(0x4DFF);

  static JAXGEMM_DEVICE uint32_t factors(uint32_t places) { return (places + both(15)) << 10; }

  template <class Nibbles>
  static JAXGEMM_DEVICE uint2 fetch(const Nibbles& nibbles, int run, int lower) {
    return nibbles.template read<uint2>(run, lower);
  }

  JAXGEMM_DEVICE uint2 widen(uint2 words, uint32_t factors, int lower) const {
    const auto two = bit_cast<__half2>(factors);
    const __half2 factor = lower ? __high2half2(two) : __low2half2(two);
    const auto shifted = [&](uint32_t left, uint32_t right) {
      return __byte_perm(bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(left), factor)),
                         bit_cast<uint32_t>(__hmul2_rn(bit_cast<__half2>(right), factor)), 0x7531);
    };
    return {shifted(first(words.x), first(words.y)), shifted(second(words.x), second(words.y))};
  }

 private:
  // `first` and `second` put a pair's magnitudes in bits 9 to 11, where they make its values times
  // 2^-14. One multiplication moves a copy of the code there, and another copy under the sign.
  JAXGEMM_DEVICE uint32_t first(uint32_t word) const {
    return (word & first_mask_) * first_mover_ & both(0x8E00);
  }

  // The lowest bit of the last pair lies too high for a multiplication to move it, so it is
  // rotated.
  JAXGEMM_DEVICE uint32_t second(uint32_t word) const {
    return ((word & second_mask_) * second_mover_ & both(0x8C00)) |
           (__funnelshift_l(word, word, rotation_) & both(0x0200));
  }

  static JAXGEMM_DEVICE uint32_t by_pair(uint32_t even, uint32_t odd) {
    return in_register(first_pair() ? odd : even);
  }

  const uint32_t first_mask_ = by_pair(both(0x81C0), both(0x1038)),
                 first_mover_ = by_pair(9, 9 << 3);
  const uint32_t second_mask_ = by_pair(both(0x0206), both(0x2C00)),
                 second_mover_ = by_pair(9 << 6, 5);
  const uint32_t rotation_ = by_pair(9, 32 - 5);
};

// In the plain order, each code picks its magnitude from a table of eight bytes.
struct PlainWidener {
  static constexpr float kUnit = 0.25f;
  static constexpr uint32_t kMagnitudes = both(0x7777);

  static JAXGEMM_DEVICE uint32_t factors(uint32_t places) { return places; }

  template <class Nibbles>
  static JAXGEMM_DEVICE uint2 fetch(const Nibbles& nibbles, int run, int lower) {
    return {nibbles.template read<uint16_t>(run, lower),
            nibbles.template read<uint16_t>(run, lower, 8)};
  }

  JAXGEMM_DEVICE uint2 widen(uint2 halves, uint32_t places, int lower) const {
    const uint32_t place = lower ? places >> 16 : places & 0xFFFF;
    const uint2 table{0x0A080400 + place * 0x04040400, 0x12100E0C + place * 0x04040404};
    return Element<DType::kE2M1>::look_up(halves.x + (halves.y << 16), table);
  }
};

// Each lane of a quad reads the scales of one of a k-tile's four blocks.
template <class Rows, bool kInterleaved>
class Mxfp4Shifter {
 public:
  // What `decode` needs of one run. Fetching it ahead hides the latency of shared memory.
  struct Run {
    uint2 codes[2];
    uint32_t factors;
  };

  JAXGEMM_DEVICE Mxfp4Shifter(const Params& params, const Tile& tile, int down)
      : params_(params), tile_(tile), down_(down), codes_(params, tile, down), nibbles_(down) {}

  JAXGEMM_DEVICE void place_window(const uint8_t* scales) {
    uint32_t top = own_of(scales);
    top = __vmaxu2(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = __vmaxu2(top, __shfl_xor_sync(kAllLanes, top, 2));
    top = __vminu2(top + both(kHeadroom), both(kE8M0Nan - 1));
    bias_ = in_register(both(kBias + kLast) - top);
  }

  // Returns what a decoded 1 stands for, in each row.
  JAXGEMM_DEVICE float2 unit() const { return unit_under(both(kBias + kLast) - bias_); }

  // Returns whether the windows hold all of the warpgroup's blocks.
  JAXGEMM_DEVICE bool start_k_tile(const uint8_t* rows, const uint8_t* scales) {
    nibbles_.start_k_tile(rows);
    const uint32_t own = own_of(scales);
    factors_ = Widener::factors((own + bias_) & both(kLast));
    if (__builtin_expect(!vote_.any(distance(own)), true)) return true;
    return !vote_.any(loses_anything(own_of(scales)));
  }

  JAXGEMM_DEVICE Run fetch(int run) const {
    return fetch(run, __shfl_sync(kAllLanes, factors_, run, 4));
  }

  // Calls multiply(run, its Run, its unit) for each run, which is then exact under any scale.
  template <class F>
  JAXGEMM_DEVICE void for_each_run_alone(const uint8_t* rows, const uint8_t* scales, F&& multiply) {
    nibbles_.start_k_tile(rows);
    const uint32_t own = own_of(scales);
#pragma unroll 1
    for (int run = 0; run < Nibbles::kRuns; ++run) {
      multiply(run, fetch(run, Widener::factors(both(kLast))),
               unit_under(__shfl_sync(kAllLanes, own, run, 4)));
    }
  }

  JAXGEMM_DEVICE void decode(const Run& run, uint32_t (&registers)[4]) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint2 eight = widener_.widen(run.codes[lower], run.factors, lower);
      registers[lower] = eight.x;
      registers[2 + lower] = eight.y;
    }
    pin(registers);
  }

 private:
  using Nibbles = NibbleQuads<Rows, kInterleaved>;
  using Widener = std::conditional_t<kInterleaved, InterleavedWidener, PlainWidener>;
  // A scale plus `bias_` is kBias plus its place in the window. The last place lies kHeadroom above
  // the first k-tile's largest scale.
  static constexpr uint32_t kBias = 256, kLast = 15, kHeadroom = 7;

  JAXGEMM_DEVICE uint32_t own_of(const uint8_t* scales) const {
    uint32_t own;
    codes_.read(scales, [&](int, uint32_t upper, uint32_t lower) { own = upper + (lower << 16); });
    return own;
  }

  // This is zero for a scale inside the window.
  JAXGEMM_DEVICE uint32_t distance(uint32_t scales) const {
    return masked_and_flipped(scales + bias_, ~both(kLast), both(kBias));
  }

  static JAXGEMM_DEVICE float2 unit_under(uint32_t scales) {
    return {Widener::kUnit * decode_e8m0(scales & 0xFFFF),
            Widener::kUnit * decode_e8m0(scales >> 16)};
  }

  // A block of zeros, such as those past the end of K, is exact under any scale but NaN. Rows past
  // the edge are stale, and so must have no say.
  JAXGEMM_DEVICE bool loses_anything(uint32_t own) const {
    bool loses = false;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = Rows::first(down_) + lane_index() / 4 + lower * Rows::kLower;
      const uint4 run = nibbles_.read_whole(lane_index() % 4, lower);
      const bool counts = ((run.x | run.y | run.z | run.w) & Widener::kMagnitudes) ||
                          uint16_t(own >> 16 * lower) == kE8M0Nan;
      loses |= counts && uint16_t(distance(own) >> 16 * lower) &&
               tile_.col + Rows::in_matrix(row) < params_.cols;
    }
    return loses;
  }

  JAXGEMM_DEVICE Run fetch(int run, uint32_t factors) const {
    return {{Widener::fetch(nibbles_, run, 0), Widener::fetch(nibbles_, run, 1)}, factors};
  }

  const Params& params_;
  const Tile& tile_;
  const int down_;
  const ScaleCodes<Rows, 4> codes_;
  Nibbles nibbles_;
  const WarpgroupVote vote_;
  const Widener widener_{};
  uint32_t bias_, factors_;
};

template <class RowOrder = PlainRows>
struct ShiftingFeed {
  using Rows = RowOrder;
  static constexpr int kCopiedRowBytes = SmemBuffer<4>::kBytes;

  template <class F>
  static JAXGEMM_DEVICE void with_buffers(const Params&, F&& body) {
    body(SmemBuffers<SmemBuffer<4>>{});
  }

  template <class F>
  static JAXGEMM_DEVICE void with_reader(const Params& params, const Tile& tile, int down,
                                         F&& body) {
    with_constant(params.b_interleaved, [&](auto interleaved) {
      body(Mxfp4Shifter<Rows, interleaved>(params, tile, down));
    });
  }
};

}  // namespace jaxgemm::sm90
