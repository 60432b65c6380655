// Stores a result whose columns are contiguous, straight from registers.
//
// Only b can have square blocks, and a weight's gradient must rescale an operand to get them. With
// this store that can be the smaller operand, whichever of the two has the gradient's columns.
#pragma once

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct Transposing : Mainloop {
  using Mainloop::Mainloop;
  static constexpr bool kHasSlots = false, kTakesGroupsOfBlocks = false;
  static constexpr int kStoreBytes = 0;
  static_assert(Mainloop::kPasses == 1);
};

template <class Shape>
struct TransposingEpilogue : Epilogue<Shape> {
  using Epilogue<Shape>::Epilogue;

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) const {
    const FragmentPlace place = this->place_of(tile, 0);
    if (this->is_own(place, 0)) store_swapped(accum[0], this->params_.output.out, place);
  }
};

template <class Mainloop>
struct EpilogueFor<Transposing<Mainloop>> {
  using Type = TransposingEpilogue<Transposing<Mainloop>>;
};

}  // namespace jaxgemm::sm90
