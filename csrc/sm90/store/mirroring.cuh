// A kernel for symmetric results. It walks only the tiles of the lower triangle, and Epilogue
// stores each of that triangle's elements twice. Other kernels are spared this code.
#pragma once

#include "common/error.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct Mirroring : Mainloop {
  using Mainloop::Mainloop;
  static constexpr bool kIsSymmetric = true;
  static_assert(Mainloop::kSwapped ? !Mainloop::kHasSlots : Mainloop::kCols % kSlabRows == 0);

  static void check(const GemmProblem& p) {
    Mainloop::check(p);
    require(p.symmetric, "this kernel computes only symmetric results");
  }
};

}  // namespace jaxgemm::sm90
