// The backward pass through an activation in block FP8, in the epilogue of the product that gives
// the hidden rows' gradient. It writes only what the other products read: u's gradient, quantized
// along either axis, and the hidden rows, quantized along the tokens.
//
// A tile is one block of tokens high. Its two results are transposed through the slots of all the
// warps, one block of columns at a time, so that each thread then has one whole block to quantize.
#pragma once

#include "sm90/store/loading.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct WithQuantizedDerivatives
    : WithStep<Mainloop, LayerStep::Kind::kActivationDerivative, /*kUnderNextTile=*/true> {
  using Base = WithStep<Mainloop, LayerStep::Kind::kActivationDerivative, true>;
  using Base::Base;

  static void check(const GemmProblem& p) {
    Base::check(p);
    require(p.step.out_scales && !p.fusion.any(),
            "this kernel must quantize, and takes no factors");
  }
};

template <class Shape>
class QuantizedDerivativesEpilogue : public LoadingEpilogue<Shape> {
  static_assert(Shape::kRows == kScaleBlock);
  static constexpr int kPairs = kScaleBlock / 4;  // A thread has this many of a block of columns.
  static constexpr int kColumnBytes = 2 * kScaleBlock;
  using Base = LoadingEpilogue<Shape>;
  using Base::lane, Base::own_slot, Base::warp;

  struct Column {
    float scale, sum;
  };

 public:
  using Base::Base;

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    const StepParams& params = this->params();
    FragmentPlace place = this->place_of(tile, 0);
    uint32_t of_hidden[2 * kPairs], u[2 * kPairs];
    round_fragment(accum[0], of_hidden);
    // u is zero outside the result, and so the hidden rows are too.
    this->await_tile();
#pragma unroll
    for (int slot = 0; slot < SlotRing::kSlots; ++slot)
      this->read_slot(slot, u + slot * SlotRing::kPairs);
    if (tile.row >= tile.row_end) return;
    const int end = uniform(min(place.col + Shape::kCols, place.col_end));
    // The second block moves to the first one's registers, so that both share this code.
#pragma unroll 1
    for (; place.col < end; place.col += kScaleBlock) {
      uint32_t gradient[kPairs], hidden[kPairs];
      if (place.row >= place.row_end) clear(of_hidden);
      with_gate</*kHasGate=*/false>(params.step.gate, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          hidden[i] = function.hidden(0, u[i]);
          gradient[i] = function.gradient(u[i], of_hidden[i]);
        }
      });
      this->locate();
      cute::tma_store_wait<0>();
      meet_all_consumers<Shape>();
      transpose(gradient, 0);
      transpose(hidden, kScaleBlock);
      meet_all_consumers<Shape>();
      const Column column = quantize_column();
      quantize_rows(gradient, Rounding::kExactUp, params, place, [&](auto&& codes) {
        SlotRing::fill_bytes(own_slot(2), codes, lane());
        send(tile.row, place);
      });
      // This comes last, because the fence before TMA's copies would wait for it.
      store_column(column, tile.row / kScaleBlock, place.col + first_own_col() + lane());
#pragma unroll
      for (int i = 0; i < kPairs; ++i) u[i] = u[kPairs + i], of_hidden[i] = of_hidden[kPairs + i];
    }
  }

 private:
  // The rows of a transposed form are aligned, so a fragment lies wholly inside or wholly outside.
  static JAXGEMM_DEVICE void clear(uint32_t* pairs) {
    __syncwarp();  // This keeps the caller's `if` a branch.
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = 0;
  }

  // Column i is for consumer thread i, and lies in its warp's slots. A unit is eight tokens.
  JAXGEMM_DEVICE uint8_t* unit_of_column(unsigned column, unsigned unit) const {
    return shared_memory() + this->params().slots_offset + column * kColumnBytes +
           (unit ^ column % 8) * 16;
  }

  JAXGEMM_DEVICE void transpose(const uint32_t (&pairs)[kPairs], int first_column) const {
    uint8_t* const first =
        unit_of_column(lane() / 16 * 8 + lane() % 8, 2 * warp() + lane() / 8 % 2);
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      uint8_t* target = first + (first_column + 4 * i) * kColumnBytes;
      cute::SM90_U16x8_STSM_T::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
                                    *reinterpret_cast<cute::uint128_t*>(target));
    }
  }

  // The first warpgroup has the gradient's columns, and the second those of the hidden rows.
  JAXGEMM_DEVICE int own_form() const { return warp() / kWarpsPerGroup; }
  JAXGEMM_DEVICE int first_own_col() const { return warp() % kWarpsPerGroup * kWarpSize; }

  // Leaves the warp's codes in its first two slots.
  JAXGEMM_DEVICE Column quantize_column() const {
    uint32_t pairs[kScaleBlock / 2];
#pragma unroll
    for (int unit = 0; unit < kScaleBlock / 8; ++unit) {
      const uint8_t* source = unit_of_column(warp() * kWarpSize + lane(), unit);
      reinterpret_cast<uint4*>(pairs)[unit] = *reinterpret_cast<const uint4*>(source);
    }
    uint32_t most[4] = {};
#pragma unroll
    for (int i = 0; i < kScaleBlock / 2; ++i) most[i % 4] = larger_pair(most[i % 4], pairs[i]);
    const uint32_t both = larger_pair(larger_pair(most[0], most[1]), larger_pair(most[2], most[3]));
    const float amax = fabsf(unpack_pair<DType::kBF16>(larger_pair(both, both << 16)).y);
    const BlockFp8Rule rule(Rounding::kExactUp, amax);
    clip_for_e4m3(pairs, amax);
    __syncwarp();
    // The scale is a power of two, so bf16 holds these products.
    const __nv_bfloat162 factor = __float2bfloat162_rn(rule.apply(1));
    const auto scaled_pair = [&](int i) {
      return unpack_pair<DType::kBF16>(
          bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(pairs[i]), factor)));
    };
    float sums[4] = {};
#pragma unroll
    for (int first = 0; first < kScaleBlock / 2; first += 8) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 one = scaled_pair(first + 2 * i), two = scaled_pair(first + 2 * i + 1);
        const float scaled[] = {one.x, one.y, two.x, two.y};
        words[i] = Element<DType::kE4M3>::encode_word(scaled);
        sums[i] += one.x + one.y + (two.x + two.y);
      }
      *reinterpret_cast<uint4*>(own_slot(0) + swizzled_offset(lane(), 2 * first)) =
          bit_cast<uint4>(words);
    }
    return {rule.scale, (sums[0] + sums[1] + (sums[2] + sums[3])) * rule.scale};
  }

  JAXGEMM_DEVICE void store_column(Column column, int block, int col) const {
    const StepParams& params = this->params();
    *params.transposed.scales[own_form()].template at<float>({}, col, block) = column.scale;
    if (own_form() == 0 && params.step.row_sums)
      *params.step.row_sums.at<float>({}, block, col) = column.sum;
  }

  JAXGEMM_DEVICE void send(int row, const FragmentPlace& place) const {
    const StepParams& params = this->params();
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int slot = 0; slot < 2; ++slot) {
        store_box(params.transposed_maps[own_form()], own_slot(slot),
                  {params.store, {}, row, place.col + first_own_col() + slot * kWarpRows});
      }
      store_box(params.slot_map, own_slot(2), {params.store, {}, place.col, place.row});
      cute::tma_store_arrive();
    }
    __syncwarp();
  }
};

template <class Mainloop>
struct EpilogueFor<WithQuantizedDerivatives<Mainloop>> {
  using Type = QuantizedDerivativesEpilogue<WithQuantizedDerivatives<Mainloop>>;
};

}  // namespace jaxgemm::sm90
