// Adds a residual and any bias, and nothing else. The general epilogue waits for both to load.
#pragma once

#include "sm90/store/loading.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct WithResidual : WithStep<Mainloop, LayerStep::Kind::kResidual, /*kUnderNextTile=*/true> {
  using WithStep<Mainloop, LayerStep::Kind::kResidual, true>::WithStep;
};

template <class Shape>
class ResidualEpilogue : public LoadingEpilogue<Shape> {
  using LoadingEpilogue<Shape>::kPairs;

 public:
  using LoadingEpilogue<Shape>::LoadingEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    LoadingEpilogue<Shape>::prefetch(tile);
    bias_.load(this->params().output.fusion.bias, tile);
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    const StepParams& params = this->params();
    const FragmentPlace place = this->place_of(tile, 0);
    this->await_tile();
    if (place.row >= place.row_end) return;
    bias_.add(accum[0], params.output.fusion.bias);
#pragma unroll
    for (int slot = 0; slot < SlotRing::kSlots; ++slot) {
      uint32_t pairs[kPairs];
      this->read_slot(slot, pairs);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float* sums = accum[0] + 2 * (slot * kPairs + i);
        const float2 residual = unpack_pair<DType::kBF16>(pairs[i]);
        pairs[i] = pack_pair<DType::kBF16>(sums[0] + residual.x, sums[1] + residual.y);
      }
      SlotRing::fill(this->ring_.slot(slot), pairs);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int slot = 0; slot < SlotRing::kSlots; ++slot) {
        store_box(params.slot_map, this->ring_.slot(slot),
                  {params.store, {}, place.col + slot * SlotRing::kCols, place.row});
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

 private:
  EarlyBias<Shape::kCols> bias_;
};

template <class Mainloop>
struct EpilogueFor<WithResidual<Mainloop>> {
  using Type = ResidualEpilogue<WithResidual<Mainloop>>;
};

}  // namespace jaxgemm::sm90
