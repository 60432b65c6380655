// The backward pass through an activation in block FP8, in the epilogue of the product that gives
// the hidden rows' gradient. It writes only what the other products read: u's gradient, quantized
// along either axis, and the hidden rows, quantized along the tokens.
//
// A tile is one block of tokens high. Its two results are transposed through the slots of all the
// warps, one block of columns at a time, so that each thread then has one whole block to quantize.
#pragma once

#include "sm90/store/deferred_steps.cuh"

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
class QuantizedDerivativesEpilogue : public StepEpilogue<Shape> {
  static_assert(Shape::kRows == kScaleBlock && Shape::kCols == SlotRing::kSlots * SlotRing::kCols);
  static constexpr int kPairs = kScaleBlock / 4;  // A thread has this many of a block of columns.
  static constexpr int kColumnBytes = 2 * kScaleBlock;
  // By this pass of the mainloop the last tile's results have left the slots, which then take u.
  static constexpr int kLoadingPass = 3;

 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    tile_ = &tile;
    pass_ = 0;
  }

  JAXGEMM_DEVICE void proceed() {
    if (pass_++ == kLoadingPass) load();
  }

  JAXGEMM_DEVICE void finish() const {}
  JAXGEMM_DEVICE void sum_splits(typename Shape::Accumulator&, const Tile&) const {}

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    const StepParams& params = this->params();
    FragmentPlace place = this->place_of(tile, 0);
    if (pass_ <= kLoadingPass) load();
    locate();
    uint32_t of_hidden[2 * kPairs], u[2 * kPairs];
    round_fragment(accum[0], of_hidden);
    if (place.row >= place.row_end) clear(of_hidden);
    loaded().wait(phase_);
    phase_ ^= 1;
    read_slots(u);
    if (tile.row >= tile.row_end) return;
    const int end = uniform(min(place.col + Shape::kCols, place.col_end));
    // The second block moves to the first one's registers, so that both share this code.
#pragma unroll 1
    for (; place.col < end; place.col += kScaleBlock) {
      uint32_t gradient[kPairs], hidden[kPairs];
      with_gate</*kHasGate=*/false>(params.step.gate, [&](auto function) {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          hidden[i] = function.hidden(0, u[i]);
          gradient[i] = function.gradients(0, u[i], unpack_pair<DType::kBF16>(of_hidden[i])).u;
        }
      });
      locate();
      cute::tma_store_wait<0>();
      meet_all_consumers<Shape>();
      transpose(gradient, 0);
      transpose(hidden, kScaleBlock);
      meet_all_consumers<Shape>();
      quantize_column(tile.row, place.col);
      quantize_rows(gradient, params, place,
                    [&](auto&& codes) { SlotRing::fill_bytes(own_slot(2), codes, lane()); });
      send(tile.row, place);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) u[i] = u[kPairs + i], of_hidden[i] = of_hidden[kPairs + i];
    }
  }

 private:
  // Every address derives from this. The compiler would otherwise compute them all ahead, and run
  // out of registers.
  JAXGEMM_DEVICE void locate() {
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
    thread_ -= kGroupSize;
  }

  JAXGEMM_DEVICE int warp() const { return thread_ / kWarpSize; }
  JAXGEMM_DEVICE int lane() const { return thread_ % kWarpSize; }

  JAXGEMM_DEVICE uint8_t* own_slot(int index) const {
    return shared_memory() + this->params().slots_offset +
           (warp() * SlotRing::kSlots + index) * kSlotBytes;
  }

  // Few stages fit, so each warp can have the barrier of one that does not exist.
  static_assert(shared_bytes_per_block(1) / Shape::Stage::kBytes + Shape::kTileWarps <= kMaxStages);
  JAXGEMM_DEVICE auto& loaded() const { return barriers().full[kMaxStages - 1 - warp()]; }

  // TMA gives zeros for what lies outside u, and so the hidden rows are zero there too.
  JAXGEMM_DEVICE void load() {
    locate();
    cute::tma_store_wait<0>();
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      constexpr int kArrivals = Shape::Stage::kArrivals;
#pragma unroll
      for (int i = 0; i < kArrivals; ++i)
        loaded().arrive_and_expect_tx(SlotRing::kSlots * kSlotBytes / kArrivals);
#pragma unroll 1
      for (int slot = 0; slot < SlotRing::kSlots; ++slot) {
        cute::SM90_TMA_LOAD_4D::copy(&this->params().u_map, reinterpret_cast<uint64_t*>(&loaded()),
                                     l2_hint(/*streams=*/true), own_slot(slot),
                                     tile_->col + slot * SlotRing::kCols,
                                     tile_->row + warp() * kFragmentRows, 0, 0);
      }
    }
    __syncwarp();
  }

  // The rows of a transposed form are aligned, so a fragment lies wholly inside or wholly outside.
  static JAXGEMM_DEVICE void clear(uint32_t (&pairs)[2 * kPairs]) {
    __syncwarp();  // This keeps the caller's `if` a branch.
#pragma unroll
    for (uint32_t& pair : pairs) pair = 0;
  }

  // This undoes SlotRing::fill.
  JAXGEMM_DEVICE void read_slots(uint32_t (&pairs)[2 * kPairs]) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; i += 4) {
      const int byte = i % SlotRing::kPairs * 8 + lane() / 16 * 16;
      const uint8_t* source = own_slot(i / SlotRing::kPairs) + swizzled_offset(lane() % 16, byte);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), pairs[i],
                                    pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    }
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
  JAXGEMM_DEVICE void quantize_column(int row, int first_col) const {
    const StepParams& params = this->params();
    uint32_t pairs[kScaleBlock / 2];
#pragma unroll
    for (int unit = 0; unit < kScaleBlock / 8; ++unit) {
      const uint8_t* source = unit_of_column(thread_, unit);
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
    float sums[4] = {};
#pragma unroll
    for (int first = 0; first < kScaleBlock / 2; first += 8) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t left = pairs[first + 2 * i], right = pairs[first + 2 * i + 1];
        const float2 one = unpack_pair<DType::kBF16>(left), two = unpack_pair<DType::kBF16>(right);
        const float scaled[] = {rule.apply(one.x), rule.apply(one.y), rule.apply(two.x),
                                rule.apply(two.y)};
        words[i] = Element<DType::kE4M3>::encode_word(scaled);
        sums[i] += one.x + one.y + (two.x + two.y);
      }
      *reinterpret_cast<uint4*>(own_slot(0) + swizzled_offset(lane(), 2 * first)) =
          bit_cast<uint4>(words);
    }
    const int col = first_col + first_own_col() + lane(), block = row / kScaleBlock;
    *params.transposed.scales[own_form()].template at<float>({}, col, block) = rule.scale;
    if (own_form() == 0 && params.step.row_sums) {
      *params.step.row_sums.at<float>({}, block, col) = sums[0] + sums[1] + (sums[2] + sums[3]);
    }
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

  const Tile* tile_ = nullptr;
  int pass_ = 0;
  uint32_t phase_ = 0, thread_ = 0;
};

template <class Mainloop>
struct EpilogueFor<WithQuantizedDerivatives<Mainloop>> {
  using Type = QuantizedDerivativesEpilogue<WithQuantizedDerivatives<Mainloop>>;
};

}  // namespace jaxgemm::sm90
