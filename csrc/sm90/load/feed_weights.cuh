// Block-scaled rows of B, decoded to bf16 in registers: the weights are read once, as stored.
//
// A wgmma takes 16 of K. From a thread it wants pairs of neighbours: in each run of 32 elements,
// those from 8 * pair + 2 * (lane % 4), of two rows that lie eight apart.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "common/error.h"
#include "formats/elements.cuh"
#include "sm90/load/weight_scales.cuh"

namespace jaxgemm::sm90 {

// What a thread gives the wgmmas of one part of a step: two for each run.
template <int kMmas>
using Part = uint32_t[kMmas][4];

template <int kMmas>
JAXGEMM_DEVICE uint32_t& pair_register(Part<kMmas>& registers, int run, int pair, int lower) {
  return registers[2 * run + pair / 2][pair % 2 * 2 + lower];
}

// The codes reach bf16 as their values times 2^-126, and the scales make up for that factor.
template <int kStepElements, bool kNvfp4, bool kInterleaved>
class Fp4Reader {
 public:
  using Type = cute::bfloat16_t;
  // An E4M3 scale times 2^118 is the most that bf16 holds.
  static constexpr float kUnit = kNvfp4 ? 0x1p8f : 1;

  JAXGEMM_DEVICE Fp4Reader(const Params& params, const Tile& tile, int row)
      : codes_(params, tile, row),
        first_run_(kInterleaved ? run_offset(row + lane_index() % 16, lane_index() / 16)
                                : run_offset(row + lane_index() / 4, 0) + lane_index() % 4) {}

  JAXGEMM_DEVICE void start_step(int, const uint8_t* rows, const uint8_t* scales) {
    stage_ = rows;
    uint32_t any_excess = 0;
    codes_.read(scales, [&](int i, uint32_t upper, uint32_t lower) {
      if constexpr (kNvfp4) {
        const float2 two = __half22float2(Element<DType::kE4M3>::decode_pair(upper + (lower << 8)));
        scales_[i] = pack_pair<DType::kBF16>(two.x * 0x1p118f, two.y * 0x1p118f);
      } else {
        // Past code 128, scale times 2^126 leaves bf16. The rest is rare, and applied apart.
        const uint32_t codes = upper + (lower << 16), within = __vminu2(codes, both(128));
        scales_[i] = (within + both(126)) << 7;
        any_excess |= excess_[i] = codes - within;
      }
    });
    if constexpr (kInterleaved) {
#pragma unroll
      for (int i = 0; i < kRuns / 2; ++i) {
        const uint8_t* run = run_of(2 * i);
        uint32_t* w = words_ + 4 * i;
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(run), w[0], w[1],
                                      w[2], w[3]);
      }
    }
    any_excess_ = !kNvfp4 && __any_sync(kAllLanes, any_excess);
  }

  template <int kMmas>
  JAXGEMM_DEVICE void read(int part, Part<kMmas>& registers) const {
    kInterleaved ? spread_words(part, registers) : spread_bytes(part, registers);
    scale(part, registers, [&](int block) { return codes_.of_block(scales_, block); });
    if (any_excess_) {
      scale(part, registers, [&](int block) {
        const uint32_t excess = codes_.of_block(excess_, block);
        return (excess + both(127)) << 7 | __vcmpeq2(excess, both(kE8M0Nan - 128));
      });
    }
  }

 private:
  static constexpr int kRuns = kStepElements / 32, kRowBytes = kStepElements / 2;
  static constexpr int kMmasPerBlock = kNvfp4 ? 1 : 2;
  using Codes = ScaleCodes<2 * kRuns / kMmasPerBlock>;
  using Fp4 = Element<DType::kE2M1>;

  static JAXGEMM_DEVICE constexpr uint32_t both(uint32_t half) { return half * 0x10001; }

  // The swizzle permutes a row's runs by the number of the 128 bytes that the row lies in.
  static JAXGEMM_DEVICE uint32_t run_offset(uint32_t row, int run) {
    return kept(row * kRowBytes + (run ^ row * kRowBytes / kLineBytes % kRuns) * 16);
  }

  JAXGEMM_DEVICE const uint8_t* run_of(int run) const { return stage_ + (first_run_ ^ run * 16); }

  // `prepare` has gathered a thread's eight codes of a run in one word.
  template <int kMmas>
  JAXGEMM_DEVICE void spread_words(int part, Part<kMmas>& registers) const {
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i) {
      pair_register(registers, i / 8, i % 4, i / 4 % 2) =
          Fp4::interleaved_pair(words_[part * kMmas + i / 4], i % 4);
    }
  }

  // A multiplication puts one copy of each code under the sign, and one under the magnitude.
  template <int kMmas>
  JAXGEMM_DEVICE void spread_bytes(int part, Part<kMmas>& registers) const {
#pragma unroll
    for (int i = 0; i < 4 * kMmas; ++i) {
      const int run = i / 8, lower = i / 4 % 2, pair = i % 4;
      const uint32_t byte = run_of(part * kMmas / 2 + run)[lower * 8 * kRowBytes + 4 * pair];
      pair_register(registers, run, pair, lower) =
          (byte * 0x1001 & both(0xF)) * 0x1040 & Fp4::kPlacesInBf16;
    }
  }

  // `scales(block)` has the upper row's in its low half.
  template <int kMmas, class Scales>
  static JAXGEMM_DEVICE void scale(int part, Part<kMmas>& registers, Scales scales) {
#pragma unroll
    for (int first = 0; first < kMmas; first += kMmasPerBlock) {
      const auto two = bit_cast<__nv_bfloat162>(scales((part * kMmas + first) / kMmasPerBlock));
#pragma unroll
      for (int i = 0; i < 4 * kMmasPerBlock; ++i) {
        const __nv_bfloat162 factor = i % 2 ? __high2bfloat162(two) : __low2bfloat162(two);
        uint32_t& pair = registers[first + i / 4][i % 4];
        pair = bit_cast<uint32_t>(__hmul2_rn(bit_cast<__nv_bfloat162>(pair), factor));
      }
    }
  }

  const Codes codes_;
  const uint32_t first_run_;
  const uint8_t* stage_ = nullptr;
  uint32_t words_[2 * kRuns], scales_[Codes::kOwn], excess_[Codes::kOwn];
  bool any_excess_ = false;
};

// By way of float32, which holds every scale, and rounds as `dequantize` does.
template <DType kType, class Scales>
class Fp8Reader {
 public:
  using Type = cute::bfloat16_t;
  static constexpr float kUnit = 1;

  JAXGEMM_DEVICE Fp8Reader(const Params& params, const Tile& tile, int row)
      : scales_(params, tile, row), row_(row + lane_index() / 4) {}

  JAXGEMM_DEVICE void start_step(int step, const uint8_t* rows, const uint8_t* scales) {
    stage_ = rows + row_ * kLineBytes + lane_index() % 4 * 2;
    scales_.start_step(step, scales);
  }

  template <int kMmas>
  JAXGEMM_DEVICE void read(int part, Part<kMmas>& registers) const {
#pragma unroll
    for (int run = 0; run < kMmas / 2; ++run) {
      const float2 scales = scales_.of_run(part * kMmas / 2 + run);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int lower = i / 4, pair = i % 4, unit = part * kMmas + 2 * run + pair / 2;
        const uint8_t* codes =
            stage_ + (unit ^ row_ % 8) * 16 + lower * 8 * kLineBytes + pair % 2 * 8;
        const float2 two =
            __half22float2(Element<kType>::decode_pair(*reinterpret_cast<const uint16_t*>(codes)));
        const float scale = lower ? scales.y : scales.x;
        pair_register(registers, run, pair, lower) =
            pack_pair<DType::kBF16>(two.x * scale, two.y * scale);
      }
    }
  }

 private:
  Scales scales_;
  const int row_;
  const uint8_t* stage_ = nullptr;
};

template <int kBits, int kStep = kScaleBlock>
struct WeightFeed {
  static constexpr int kElementBytes = 2;
  static constexpr int kStepElements = kStep;
  static constexpr int kRowBytes = kStep * kBits / 8;
  static constexpr int kScalePieceBytes = kBits == 4 ? kStep / 16 : 4;  // Of the finest format.
  static constexpr int kCopiedRowBytes = 2 * kScalePieceBytes;
  template <class Stage, int kRows>
  using Copier = WeightScaleWriter<WeightFeed, Stage, kRows>;

  static void check(const GemmProblem& p) {
    const bool known = kBits == 4 ? p.b.dtype == DType::kE2M1 && p.b_scale_cols <= 32
                       : p.b_scale_cols == 32
                           ? is_fp8(p.b.dtype)
                           : p.b.dtype == DType::kE4M3 && p.b_scale_cols == kScaleBlock;
    require(p.a.dtype == DType::kBF16 && !p.a_scales && p.b_scales && known && p.a.row_major() &&
                p.b.row_major() && p.b_scales.col_stride <= 1,
            "this kernel multiplies bf16 by ", kBits,
            "-bit block-scaled weights, both K-major, not ", p.a, " by ", p.b, " in blocks of ",
            p.b_scale_cols);
    require(reinterpret_cast<uintptr_t>(p.b_scales.data) % kScalePieceBytes == 0, "the scales ",
            p.b_scales, " must start at a multiple of ", kScalePieceBytes, " bytes");
  }

  template <class F>
  static JAXGEMM_DEVICE void with_reader(const Params& params, const Tile& tile, int row,
                                         F&& body) {
    const int block = params.b_scales.block_cols;
    if constexpr (kBits == 4) {
      with_constant(params.b_interleaved, [&](auto interleaved) {
        with_constant(block == 16, [&](auto nvfp4) {
          body(Fp4Reader<kStep, nvfp4, interleaved>(params, tile, row));
        });
      });
    } else if (block == kScaleBlock) {
      body(Fp8Reader<DType::kE4M3, BlockFp8Scales>(params, tile, row));
    } else if (params.b().dtype == DType::kE4M3) {
      body(Fp8Reader<DType::kE4M3, MxScales>(params, tile, row));
    } else {
      body(Fp8Reader<DType::kE5M2, MxScales>(params, tile, row));
    }
  }
};

}  // namespace jaxgemm::sm90
