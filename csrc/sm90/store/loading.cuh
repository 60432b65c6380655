// The base of epilogues that read a bf16 matrix of the result's shape, which `u_map` maps. Each
// warp has TMA bring its fragment into its own slots during the mainloop, so no load is left to
// wait for.
#pragma once

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class LoadingEpilogue : public StepEpilogue<Shape> {
  static_assert(Shape::kDefers && Shape::kCols == SlotRing::kSlots * SlotRing::kCols);
  // By this pass of the mainloop, the last tile's results have usually left the slots.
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

  // K is never split, because the slots would then overlay the stages.
  JAXGEMM_DEVICE void sum_splits(typename Shape::Accumulator&, const Tile&) const {}

 protected:
  // Every warp must call this once for each tile, even if it has none of the rows.
  JAXGEMM_DEVICE void await_tile() {
    if (pass_ <= kLoadingPass) load();
    locate();
    loaded().wait(phase_);
    phase_ ^= 1;
  }

  // This undoes SlotRing::fill.
  JAXGEMM_DEVICE void read_slot(int slot, uint32_t* pairs) const {
#pragma unroll
    for (int i = 0; i < SlotRing::kPairs; i += 4) {
      const uint8_t* source =
          own_slot(slot) + swizzled_offset(lane() % 16, 8 * i + lane() / 16 * 16);
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), pairs[i],
                                    pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    }
  }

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

 private:
  // Few stages fit, so each warp can have the barrier of one that does not exist.
  static_assert(shared_bytes_per_block(1) / Shape::Stage::kBytes + Shape::kTileWarps <= kMaxStages);
  JAXGEMM_DEVICE auto& loaded() const { return barriers().full[kMaxStages - 1 - warp()]; }

  // TMA gives zeros for what lies outside the matrix.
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

  const Tile* tile_ = nullptr;
  int pass_ = 0;
  uint32_t phase_ = 0, thread_ = 0;
};

}  // namespace jaxgemm::sm90
