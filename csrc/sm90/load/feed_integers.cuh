// Decodes int4 and int8 rows of B to bf16, in registers.
#pragma once

#include "formats/integer_block.cuh"
#include "sm90/load/feed_weights.cuh"

namespace jaxgemm::sm90 {

// A quad of lanes shares two rows. Its lanes take turns at converting the blocks' scales and zero
// points, and fetch the others from each other. With `kFine`, each run of 32 counts as a block.
template <class Feed, bool kFine, bool kWide>
class IntegerScales {
 public:
  using Block = IntegerBlock<kWide>;

  JAXGEMM_DEVICE IntegerScales(const Params& params, const Tile& tile, int down)
      : params_(params),
        row_(in_register(Rows::first(down) + lane_index() / 4 + lane_index() % 2 * Rows::kLower)) {
    // This offset counts scales, not bytes. Only its low bits matter.
    first_ = in_register(Rows::offset(params.b_scales, params, tile, row_) >> (bytes() >> 1)) +
             tile.k_range.begin * (params.b_scales.k_tile_bytes >> (bytes() >> 1));
  }

  JAXGEMM_DEVICE void start_k_tile(int k_tile, const uint8_t* buffers) {
    const ScaleParams& b = params_.b_scales;
    const uint32_t at = first_ + k_tile * (b.k_tile_bytes >> (bytes() >> 1));
    const uint8_t* scales =
        buffers + row_ * ScaleBuffer::kBytes + at * bytes() % ScaleBuffer::kPiece;
    const uint8_t* zero_points = buffers + Feed::kRows * ScaleBuffer::kBytes +
                                 row_ * ZeroPointBuffer::kBytes + at % ZeroPointBuffer::kPiece;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int block = (lane_index() % 4 / 2 + 2 * i) % kBlocks;
      const int index = block * kRunsPerBlock * 32 >> __ffs(b.block_cols) - 1;
      uint32_t bits = *reinterpret_cast<const uint16_t*>(scales + index * bytes()) << 16;
      if constexpr (kWide) {
        const float scale = bytes() == 4 ? *reinterpret_cast<const float*>(scales + index * 4)
                                         : __half2float(__ushort_as_half(bits >> 16));
        bits = __float_as_uint(scale) & 0xFFFF0000;
        rests_[i] = pack_pair<DType::kBF16>(0, scale - __uint_as_float(bits));
      }
      const int zero_point = params_.b_zero_points.scales ? int8_t(zero_points[index]) : 0;
      const float offset = integer_offset<Feed::kBits>(zero_point);
      words_[i] = __byte_perm(bits, __float_as_uint(offset), 0x7632);
    }
  }

  JAXGEMM_DEVICE Block of_run(int run, int lower) const {
    const int block = run / kRunsPerBlock;
    const auto fetch = [&](const uint32_t (&own)[kOwn]) {
      return bit_cast<__nv_bfloat162>(
          __shfl_sync(kAllLanes, own[block / 2], block % 2 * 2 + lower, 4));
    };
    const __nv_bfloat162 word = fetch(words_);
    return {__high2bfloat162(word), __low2bfloat162(word),
            kWide ? __high2bfloat162(fetch(rests_)) : word};
  }

  static constexpr int kRunsPerBlock = kFine ? 1 : 4;

 private:
  using Rows = typename Feed::Rows;
  using ScaleBuffer = typename Feed::template BuffersFor<kFine, kWide>::Scales;
  using ZeroPointBuffer = typename Feed::template BuffersFor<kFine, kWide>::ZeroPoints;
  static constexpr int kBlocks = Feed::kTileK / 32 / kRunsPerBlock;
  static constexpr int kOwn = ceil_div(kBlocks, 2);

  JAXGEMM_DEVICE int bytes() const { return kWide ? params_.b_scales.element_bytes : 2; }

  const Params& params_;
  const int row_;
  uint32_t first_, words_[kOwn], rests_[kOwn];
};

template <class Feed, class Scales, bool kInterleaved>
class IntegerReader {
 public:
  using Type = cute::bfloat16_t;
  static constexpr float kUnit = kIntegerUnit;

  JAXGEMM_DEVICE IntegerReader(const Params& params, const Tile& tile, int down)
      : scales_(params, tile, down), codes_(codes_from(down)) {}

  JAXGEMM_DEVICE void start_k_tile(int k_tile, const uint8_t* rows, const uint8_t* scales) {
    codes_.start_k_tile(rows);
    scales_.start_k_tile(k_tile, scales);
    if constexpr (kInterleaved) codes_.load_words(words_);
  }

  template <int kMmas>
  JAXGEMM_DEVICE void read(int part, Part<kMmas>& registers) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const int run = part * kMmas / 2 + i / 2, lower = i % 2;
      if (run % Scales::kRunsPerBlock == 0) blocks_[lower] = scales_.of_run(run, lower);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        pair_register(registers, i / 2, pair, lower) = decode(run, pair, lower);
      }
    }
  }

 private:
  using Codes = std::conditional_t<Feed::kBits == 4, NibbleRows<typename Feed::Rows, Feed::kTileK>,
                                   ByteRows<typename Feed::Rows>>;

  static JAXGEMM_DEVICE Codes codes_from(int down) {
    if constexpr (Feed::kBits == 4 && !kInterleaved) {
      return Codes(down, lane_index() % 4);
    } else {
      return Codes(down);
    }
  }

  JAXGEMM_DEVICE uint32_t decode(int run, int pair, int lower) const {
    const auto& block = blocks_[lower];
    if constexpr (kInterleaved) {
      return block.interleaved_pair(words_[2 * run + lower], pair);
    } else if constexpr (Feed::kBits == 4) {
      return block.pair_of_nibbles(codes_.template read<uint8_t>(run, lower, 4 * pair));
    } else {
      return block.pair_of_bytes(codes_.read(run, pair, lower));
    }
  }

  Scales scales_;
  Codes codes_;
  typename Scales::Block blocks_[2];
  uint32_t words_[Feed::kTileK / 16];
};

template <int kCodeBits, int kTileCols, int kDepth = kScaleBlock, class RowOrder = PlainRows>
struct IntegerFeed {
  using Rows = RowOrder;
  // A float32 scale is always aligned to a piece of one word, so it needs no spare piece. A larger
  // buffer would cost a tall tile one stage.
  template <bool kFine, bool kWide>
  using BuffersFor =
      SmemBuffers<std::conditional_t<kFine && kWide, Pieces<4, kDepth / 32>,
                                     SmemBuffer<kDepth / (kFine ? 32 : 128) * (kWide ? 4 : 2)>>,
                  SmemBuffer<kDepth / (kFine ? 32 : 128)>>;
  static constexpr int kBits = kCodeBits, kRows = kTileCols;
  static constexpr int kElementBytes = 2;
  static constexpr int kTileK = kDepth;
  static constexpr int kRowBytes = kDepth * kBits / 8;
  static constexpr int kCopiedRowBytes = kDepth / 8 + SmemBuffer<kDepth / 32>::kBytes;
  template <class Stage, int>
  using Copier = WeightScaleWriter<IntegerFeed, Stage, kRows>;

  static void check(const GemmProblem& p) {
    const DType own = kBits == 4 ? DType::kI4 : DType::kI8;
    check_weights(p, DType::kBF16, p.b.dtype == own, kBits == 4 ? "int4" : "int8");
  }

  template <class F>
  static JAXGEMM_DEVICE void with_buffers(const Params& params, F&& body) {
    with_scales(params, [&](auto fine, auto wide) { body(BuffersFor<fine, wide>{}); });
  }

  template <class F>
  static JAXGEMM_DEVICE void with_reader(const Params& params, const Tile& tile, int down,
                                         F&& body) {
    with_scales(params, [&](auto fine, auto wide) {
      using Scales = IntegerScales<IntegerFeed, fine, wide>;
      if constexpr (kBits == 4 && fine) {
        if (!params.b_interleaved)
          return body(IntegerReader<IntegerFeed, Scales, false>(params, tile, down));
      }
      body(IntegerReader<IntegerFeed, Scales, kBits == 4>(params, tile, down));
    });
  }

 private:
  // The usual loops come first, within the code that a launch fetches ahead: ptxas reverses
  // the order here. int4 that is not prepared uses only the most general loops.
  template <class F>
  static JAXGEMM_DEVICE void with_scales(const Params& params, F&& body) {
    const bool is_coarse =
        params.b_scales.block_cols >= kScaleBlock && (kBits == 8 || params.b_interleaved);
    const bool is_narrow = params.b_scales.scales.dtype == DType::kBF16;
    if (!is_coarse) {
      return with_constant(!is_narrow, [&](auto wide) { body(std::true_type{}, wide); });
    }
    if (!is_narrow) return body(std::false_type{}, std::true_type{});
    body(std::false_type{}, std::false_type{});
  }
};

}  // namespace jaxgemm::sm90
