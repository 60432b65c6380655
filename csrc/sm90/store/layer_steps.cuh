// The epilogues of kernels with a LayerStep. They are too long, and need too many registers, to be
// branches of the plain one.
#pragma once

#include "epilogue/gate.cuh"
#include "formats/scale_rules.cuh"
#include "sm90/store/epilogue.cuh"
#include "sm90/store/slot_ring.cuh"

namespace jaxgemm::sm90 {

template <int kCount>
JAXGEMM_DEVICE void round_fragment(const float (&accum)[kCount], uint32_t* pairs) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    pairs[i] = pack_pair<DType::kBF16>(accum[2 * i], accum[2 * i + 1]);
}

template <class Mainloop, LayerStep::Kind kKind, bool kUnderNextTile = false,
          bool kTakesScores = false>
struct WithStep : Mainloop {
  using Mainloop::Mainloop;
  static constexpr LayerStep::Kind kLayerStep = kKind;
  static constexpr int kWeights = kKind == LayerStep::Kind::kGate ? 2 : 1;
  static constexpr bool kDefers = kUnderNextTile;  // See deferred_steps.cuh.
  static constexpr int kStoreBytes = Mainloop::kSwapped
                                         ? Mainloop::kStoreBytes
                                         : Mainloop::kTileWarps * SlotRing::kSlots * kSlotBytes;
  static constexpr bool kIsScored = kTakesScores;
  static_assert(Mainloop::kPasses == 1 && Mainloop::kPingPongConsumers == 1);

  static void check(const GemmProblem& p) {
    Mainloop::check(p);
    require(bool(p.step.scores) == kIsScored, "this kernel takes ", kIsScored ? "" : "no ",
            "scores");
    require(!kIsScored || !(p.fusion.row_factors || p.fusion.col_factors),
            "scores go with no factors");
  }
};

// A pair of products differs from a single one only in its loads.
template <class Mainloop>
struct Paired : Mainloop {
  using Mainloop::Mainloop;
  static constexpr LayerStep::Kind kLayerStep = LayerStep::Kind::kPair;
};

// Whether a kernel has code of its own for a gate of GELU: see `with_gate`.
template <class Shape>
constexpr bool kHasPlainGelu =
    Shape::kCols == 256 && Shape::kGathers == Gather::Side::kNone && !Shape::kIsScored;

// The base of each step's epilogue, which does all of its work in `store`.
template <class Shape>
class StepEpilogue : public Epilogue<Shape> {
 public:
  JAXGEMM_DEVICE StepEpilogue(const StepParams& params, const BlockRole& role, int warp)
      : Epilogue<Shape>(params, role, warp), ring_(params, warp) {}

  JAXGEMM_DEVICE bool changes_accumulators(const Tile&) const { return false; }
  JAXGEMM_DEVICE void complete(typename Shape::Accumulator&, const Tile&) const {}

 protected:
  static constexpr int kPairs = SlotRing::kPairs;

  JAXGEMM_DEVICE const StepParams& params() const {
    return static_cast<const StepParams&>(this->params_);
  }

  // Calls body(place), if the fragment is this warp's to store.
  template <class F>
  JAXGEMM_DEVICE void with_place(const Tile& tile, F&& body) {
    this->wait_for_borrowed_slots();
    const FragmentPlace place = this->place_of(tile, 0);
    if (!this->is_own(place, 0)) return;
    tile.blank ? store_zeros(place) : body(place);
  }

  SlotRing ring_;

 private:
  // Writes zeros to every result, for the rows past the last group.
  JAXGEMM_DEVICE void store_zeros(const FragmentPlace& place) const {
    const LayerStep& step = params().step;
    constexpr bool kIsDerivative = Shape::kLayerStep == LayerStep::Kind::kGateDerivative;
    const int cols = min(Shape::kCols / Shape::kWeights, place.col_end - place.col);
    const int row = place.row + lane_index() / 2;
    if (row >= place.row_end || cols <= 0) return;
#pragma unroll 1
    for (int result = 0; result < 3; ++result) {
      const Matrix& m = result == 0   ? params().output.out
                        : result == 1 ? (kIsDerivative ? step.g_gradient : step.g)
                                      : (kIsDerivative ? step.hidden : step.u);
      const int bytes = bit_width(m.dtype) / 8;
      auto* contiguous_row =
          static_cast<uint8_t*>(m.data) + m.offset(place.batch, row, place.col) * bytes;
#pragma unroll 1
      for (int byte = lane_index() % 2 * 16; m && byte < cols * bytes; byte += 32) {
        *reinterpret_cast<uint4*>(contiguous_row + byte) = {};
      }
    }
    if (step.out_scales) *step.out_scales.at<float>(place.batch, row, place.col / kScaleBlock) = 1;
  }
};

template <class Shape>
class PreActivationEpilogue : public StepEpilogue<Shape> {
  using StepEpilogue<Shape>::kPairs;

 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    const StepParams& params = this->params();
    this->with_place(tile, [&](const FragmentPlace& place) {
      fuse_terms(accum[0], params.output, place);
#pragma unroll
      for (int across = 0; across < Shape::kCols; across += SlotRing::kCols) {
        auto& piece = reinterpret_cast<float (&)[2 * kPairs]>(accum[0][across / 2]);
        put(piece, params.u_map, params.step.u, place, across);
        activate(piece, params.output, place);
        put(piece, params.slot_map, params.output.out, place, across);
      }
    });
  }

 private:
  template <class... Target>
  JAXGEMM_DEVICE void put(const float (&piece)[2 * kPairs], const Target&... target) {
    uint32_t pairs[kPairs];
    round_fragment(piece, pairs);
    this->ring_.put(pairs, target...);
  }
};

// A tile's bias, which is loaded before its mainloop. Loading it afterwards, even with a prefetch,
// adds 8% to a product with a K of 1024.
template <int kCols>
class EarlyBias {
 public:
  // The bits stay as they are, because converting them would wait for the loads.
  JAXGEMM_DEVICE void load(const Matrix& bias, const Tile& tile) {
    if (!bias) return;
    const int col = tile.col + lane_index(), cols_left = bias.cols - col;
    const int64_t offset = bias.offset(tile.batch) + col;
    with_constant(bias.dtype == DType::kF32, [&](auto is_f32) {
      using Bits = std::conditional_t<is_f32, uint32_t, uint16_t>;
      const Bits* first = opaque(static_cast<const Bits*>(bias.data) + offset);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (i * kWarpSize < cols_left) bits_[i] = __ldg(first + i * kWarpSize);
      }
    });
  }

  JAXGEMM_DEVICE void add_with_factors(float (&accum)[kCols / 2], const Fusion& f,
                                       const FragmentPlace& place) const {
    if (f.row_factors || f.col_factors) apply_factors(accum, f, place);
    add(accum, f.bias);
  }

  JAXGEMM_DEVICE void add(float (&accum)[kCols / 2], const Matrix& row) const {
    if (!row) return;
    float own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      own[i] = row.dtype == DType::kF16
                   ? unpack_pair<DType::kF16>(bits_[i]).x
                   : __uint_as_float(bits_[i] << (row.dtype == DType::kF32 ? 0 : 16));
    }
#pragma unroll
    for (int i = 0; i < kCols / 2; i += i % 2 ? 3 : 1) {
      const int across = FragmentPlace::across(i);
      const float bias = __shfl_sync(kAllLanes, own[across / kWarpSize],
                                     across % kWarpSize + lane_index() % 4 * 2);
      accum[i] += bias;
      accum[i + 2] += bias;
    }
  }

 private:
  static constexpr int kEach = kCols / kWarpSize;
  uint32_t bits_[kEach] = {};
};

// Applies the factors and biases of both weights. The left half of a fragment is the gate's.
template <int kCount>
JAXGEMM_DEVICE void add_terms_of_both(float (&accum)[kCount], const StepParams& params,
                                      const FragmentPlace& place) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& own = reinterpret_cast<float (&)[kCount / 2]>(accum[half * kCount / 2]);
    const Fusion& f = half == 0 ? params.step.gate_fusion : params.output.fusion;
    if (f.row_factors || f.col_factors) apply_factors(own, f, place);
    if (f.bias) add_row(own, 1.0f, f.bias, place);
  }
}

template <int kCount, class Function>
JAXGEMM_DEVICE void round_both(const float (&accum)[kCount], Function gate, uint32_t* g,
                               uint32_t* u) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    g[i] = gate.rounded(accum[2 * i], accum[2 * i + 1]);
    u[i] = gate.rounded(accum[kCount / 2 + 2 * i], accum[kCount / 2 + 2 * i + 1]);
  }
}

// Each half of the result has the larger magnitude of the two, or NaN, but any sign.
JAXGEMM_DEVICE uint32_t larger_pair(uint32_t x, uint32_t y) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// Under a scale that is a power of two, an element must not round up past bf16's range.
template <int kCount>
JAXGEMM_DEVICE void clip_for_e4m3(uint32_t (&pairs)[kCount], float amax) {
  constexpr float kLimit = kCeiling<DType::kE4M3, DType::kBF16>;
  if (!__any_sync(kAllLanes, amax > kLimit)) return;
  const __nv_bfloat162 limit = __float2bfloat162_rn(kLimit);
#pragma unroll
  for (uint32_t& pair : pairs) {
    pair =
        bit_cast<uint32_t>(__hmin2(__hmax2(bit_cast<__nv_bfloat162>(pair), __hneg2(limit)), limit));
  }
}

// Each of the fragment's rows is one block of the format, and lies in one quad of lanes. This
// stores the scales, and passes `put` the codes as SlotRing::fill_bytes takes them.
template <class F>
JAXGEMM_DEVICE void quantize_rows(uint32_t (&pairs)[kScaleBlock / 4], Rounding rounding,
                                  const StepParams& params, const FragmentPlace& place, F&& put) {
  uint32_t most[2] = {};
#pragma unroll
  for (int i = 0; i < kScaleBlock / 4; ++i) most[i % 2] = larger_pair(most[i % 2], pairs[i]);
  uint32_t both =
      larger_pair(__byte_perm(most[0], most[1], 0x5410), __byte_perm(most[0], most[1], 0x7632));
  both = larger_pair(both, __shfl_xor_sync(kAllLanes, both, 1));
  both = larger_pair(both, __shfl_xor_sync(kAllLanes, both, 2));
  const float2 amaxes = unpack_pair<DType::kBF16>(both & 0x7FFF7FFF);
  const BlockFp8Rule rules[] = {{rounding, amaxes.x}, {rounding, amaxes.y}};

  if (rounding != Rounding::kNearest) clip_for_e4m3(pairs, fmaxf(amaxes.x, amaxes.y));
  put([&](int i) {
    const float2 two = unpack_pair<DType::kBF16>(pairs[i]);
    const BlockFp8Rule& rule = rules[i % 2];
    return __nv_cvt_float2_to_fp8x2({rule.apply(two.x), rule.apply(two.y)}, __NV_SATFINITE,
                                    __NV_E4M3);
  });

  const int lower = lane_index() % 4, row = place.own_row() + 8 * lower;
  if (lower < 2 && row < place.row_end && place.col < place.col_end) {
    *params.step.out_scales.at<float>(place.batch, row, place.col / kScaleBlock) =
        lower ? rules[1].scale : rules[0].scale;
  }
}

// FP8 leaves the CUDA cores no time for this during a mainloop.
template <class Shape>
class GatingEpilogue : public StepEpilogue<Shape> {
  using StepEpilogue<Shape>::kPairs;
  static constexpr bool kHasGate = Shape::kLayerStep == LayerStep::Kind::kGate;
  // It finishes this many of the result's columns at a time.
  static constexpr int kCols = kHasGate ? Shape::kCols / 2 : kScaleBlock;

 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    if constexpr (!kHasGate) bias_.load(this->params().output.fusion.bias, tile);
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    const StepParams& params = this->params();
    this->with_place(tile, [&](FragmentPlace place) {
      uint32_t pairs[Shape::kCols / 4];
      if constexpr (kHasGate) {
        add_terms_of_both(accum[0], params, place);
        finish(pairs, pairs + kCols / 4, place,
               [&](auto gate) { round_both(accum[0], gate, pairs, pairs + kCols / 4); });
      } else {
        bias_.add_with_factors(accum[0], params.output.fusion, place);
        round_fragment(accum[0], pairs);
        // The second block moves to the first one's registers, so that both share this code.
#pragma unroll 1
        for (int across = 0; across < Shape::kCols; across += kCols, place.col += kCols) {
          if (params.step.u) put(pairs, params.u_map, params.step.u, place);
          finish(pairs, pairs, place, [](auto) {});
#pragma unroll
          for (int i = kCols / 4; i < Shape::kCols / 4; ++i) pairs[i - kCols / 4] = pairs[i];
        }
      }
    });
  }

 private:
  // `round(gate)` sets g and u, if they are not yet set.
  template <class F>
  JAXGEMM_DEVICE void finish(const uint32_t* g, const uint32_t* u, const FragmentPlace& place,
                             F&& round) {
    const StepParams& params = this->params();
    const LayerStep& step = params.step;
    uint32_t hidden[kCols / 4];
    with_gate<kHasGate, kHasPlainGelu<Shape>>(step.gate, [&](auto gate) {
      round(gate);
      // These stores drain while the activation runs.
      if (kHasGate && step.g) {
        put(g, params.g_map, step.g, place);
        put(u, params.u_map, step.u, place);
      }
#pragma unroll
      for (int i = 0; i < kCols / 4; ++i) hidden[i] = gate.hidden(g[i], u[i]);
    });
    if constexpr (kCols == kScaleBlock) {
      if (step.out_scales) {
        return quantize_rows(hidden, step.rounding, params, place, [&](auto&& codes) {
          this->ring_.put_bytes(codes, params.slot_map, params.output.out, place);
        });
      }
    }
    put(hidden, params.slot_map, params.output.out, place);
  }

  JAXGEMM_DEVICE void put(const uint32_t* pairs, const CUtensorMap& map, const Matrix& m,
                          const FragmentPlace& place) {
#pragma unroll
    for (int across = 0; across < kCols; across += SlotRing::kCols) {
      this->ring_.put(pairs + across / 4, map, m, place, across);
    }
  }

  EarlyBias<Shape::kCols> bias_;
};

// A thread's upper row is the gate's: see GatedRows. The fragment is 8 columns of the result.
template <class Shape>
class SwappedGatingEpilogue : public StepEpilogue<Shape> {
 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile&) const {}

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) const {
    const StepParams& params = this->params();
    const LayerStep& step = params.step;
    const int lane = lane_index(), first_col = tile.col + Shape::fragment_down(this->warp_, 0) / 2;
    if (!this->leads() || first_col >= params.cols || !this->reduction_.owns(0)) return;

    const Output& transposed = params.output;
    const int col = first_col + lane / 4;
    const auto own = [&](const Matrix& m, int64_t offset, float absent) {
      return m ? load_as_float(m.data, m.dtype, offset) : absent;
    };
    const auto of_gate = [&](const Matrix& m, float absent) {
      return own(m, m.offset(tile.batch, 0, col), absent);
    };
    const auto of_up = [&](const Matrix& m, float absent) {
      return own(m, m.offset(tile.batch, col), absent);
    };
    const float2 factors{of_gate(step.gate_fusion.col_factors, 1),
                         of_up(transposed.fusion.row_factors, 1)};
    const float2 biases{of_gate(step.gate_fusion.bias, 0), of_up(transposed.fusion.bias, 0)};

    const int row = tile.row + lane / 4, rows_left = tile.row_end - row;
    const int64_t first = transposed.out.offset(tile.batch, first_col + lane % 4 * 2, row);
    const int64_t stride = opaque(transposed.out.col_stride);
    const uint32_t mask = tile.blank ? 0 : ~0u;
    const bool saves_pre_activations = bool(step.g);
    with_gate(step.gate, [&](auto gate) {
#pragma unroll
      for (int down = 0; down < Shape::kRows; down += 8) {
        const auto put = [&](const Matrix& m, uint32_t pair) {
          pair = transposed_pair(pair & mask);
          auto* target = static_cast<uint16_t*>(m.data) + first + down * stride;
          if (down < rows_left) *reinterpret_cast<uint32_t*>(target) = pair;
        };
        const float* s = &accum[0][down / 2];
        const uint32_t g = gate.rounded(s[0] * factors.x + biases.x, s[1] * factors.x + biases.x);
        const uint32_t u = gate.rounded(s[2] * factors.y + biases.y, s[3] * factors.y + biases.y);
        put(transposed.out, gate.hidden(g, u));
        if (saves_pre_activations) {
          put(step.g, g);
          put(step.u, u);
        }
      }
    });
  }
};

}  // namespace jaxgemm::sm90
