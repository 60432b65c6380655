// Stores a tile's 16-bit results a slot at a time, during the next tile's mainloop.
//
// At the end of a tile a consumer only rounds its accumulators, into spare registers, so the tensor
// cores hardly wait. TMA's loads do not queue behind a whole tile of stores. And two slots for each
// warp are enough, which leaves room for one more stage.
#pragma once

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

constexpr int kPacedSlots = 2;

template <class Mainloop>
struct WithPacedStore : Mainloop {
  using Mainloop::Mainloop;
  static constexpr bool kDefers = true, kPaces = true, kIsPlain = false;
  static constexpr int kStoreBytes = Mainloop::kTileWarps * kPacedSlots * kSlotBytes;
  static_assert(!Mainloop::kSwapped);

  template <class F>
  JAXGEMM_DEVICE void multiply(typename Mainloop::Accumulator& accum, const Tile& tile, int k_tiles,
                               F&& meanwhile) {
    Mainloop::template multiply<F, /*kTakesF16=*/true>(accum, tile, k_tiles, std::move(meanwhile));
  }
};

template <class Shape>
class PacedEpilogue : public Epilogue<Shape> {
 public:
  using Accumulator = typename Shape::Accumulator;

  JAXGEMM_DEVICE PacedEpilogue(const Params& params, const BlockRole& role, int warp)
      : Epilogue<Shape>(params, role, warp),
        slots_(uniform(shared_memory() + params.slots_offset + warp * kPacedSlots * kSlotBytes)) {}

  JAXGEMM_DEVICE void sum_splits(Accumulator&, const Tile&) { finish(); }

  JAXGEMM_DEVICE bool changes_accumulators(const Tile& tile) const {
    return Epilogue<Shape>::changes_accumulators(tile) || !is_paced(tile);
  }

  // What TMA cannot store leaves from here, which keeps that slow code behind the mainloop's.
  JAXGEMM_DEVICE void complete(Accumulator& accum, const Tile& tile) {
    Epilogue<Shape>::complete(accum, tile);
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = this->place_of(tile, pass);
      if (is_paced(tile) || !this->is_own(place, pass)) continue;
      store_fragment(accum[pass], this->params_.output.out, place);
    }
    free_registers();
  }

  JAXGEMM_DEVICE void store(Accumulator& accum, const Tile& tile) {
    with_constant(this->params_.store.dtype == DType::kBF16, [&](auto bf16) {
      constexpr DType kType = bf16 ? DType::kBF16 : DType::kF16;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const float* s = &accum[pass_of(piece)][first_col(piece) / 2];
#pragma unroll
        for (int i = 0; i < kPairs; ++i)
          pairs_[piece][i] = pack_pair<kType>(s[2 * i], s[2 * i + 1]);
      }
    });
    tile_ = &tile;
    next_ = uniform(is_paced(tile) ? 0 : kPieces);
    pause_ = 0;
  }

  // The mainloop calls this at each k-tile. If there are enough of those, every other one rests.
  JAXGEMM_DEVICE void proceed() {
    if (next_ < kPieces && --pause_ < 0) {
      send();
      pause_ = this->params_.k_tiles >= 2 * kPieces;
    }
  }

  // This is called after each mainloop, and before the block ends.
  JAXGEMM_DEVICE void finish() {
#pragma unroll 1
    while (next_ < kPieces) send();
  }

  // After `finish`, nothing reads the rounded results again, but ptxas cannot know that. It would
  // keep them, and spill, through any code that does not end with this.
  JAXGEMM_DEVICE void free_registers() {
#pragma unroll
    for (auto& piece : pairs_) {
#pragma unroll
      for (uint32_t& pair : piece) pair = 0;
    }
  }

 private:
  static constexpr int kPieces = Shape::kPasses * Shape::kSlotsPerPass, kPairs = SlotRing::kPairs;

  // TMA stops at the edge of the result, but not at that of a group.
  JAXGEMM_DEVICE bool is_paced(const Tile& tile) const {
    const Params& params = this->params_;
    return params.store.use_tma && tile.row_end >= min(tile.row + Shape::kRows, params.rows);
  }

  static JAXGEMM_DEVICE int pass_of(uint32_t piece) { return piece / Shape::kSlotsPerPass; }

  // A ragged last piece moves left, and writes some columns again.
  static JAXGEMM_DEVICE int first_col(uint32_t piece) {
    return min(int(piece % Shape::kSlotsPerPass) * SlotRing::kCols, Shape::kCols - SlotRing::kCols);
  }

  JAXGEMM_DEVICE void send() {
    uint8_t* slot = slots_ + next_ % kPacedSlots * kSlotBytes;
    static_assert(kPieces % kPacedSlots == 0);
    cute::tma_store_wait<kPacedSlots - 1>();
    __syncwarp();
    // Without `opaque`, this would become an index, and the registers an array in local memory.
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece == opaque(next_)) SlotRing::fill(slot, pairs_[piece]);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
      const int row = tile_->row + Shape::fragment_down(this->warp_, pass_of(next_));
      store_box(this->params_.slot_map, slot,
                {this->params_.store, tile_->batch, tile_->col + first_col(next_), row});
      cute::tma_store_arrive();
    }
    __syncwarp();
    ++next_;
  }

  uint8_t* const slots_;
  uint32_t pairs_[kPieces][kPairs];
  const Tile* tile_ = nullptr;  // This is the tile that `pairs_` belong to.
  int next_ = kPieces, pause_ = 0;
};

template <class Mainloop>
struct EpilogueFor<WithPacedStore<Mainloop>> {
  using Type = PacedEpilogue<WithPacedStore<Mainloop>>;
};

}  // namespace jaxgemm::sm90
