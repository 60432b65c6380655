// Stores a 16-bit result whose rows and columns are each several axes, straight from registers.
// In ping-pong that runs under the other consumer's mainloop, where a transposition would be a
// pass.
#pragma once

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct Permuting : Mainloop {
  using Mainloop::Mainloop;
  static constexpr LayerStep::Kind kLayerStep = LayerStep::Kind::kPermute;
  static constexpr bool kHasSlots = false, kIsPlain = false;
  static constexpr int kStoreBytes = 0;
};

// Transposes the 4 x 4 words of four neighbouring lanes.
JAXGEMM_DEVICE void exchange_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = lane_index() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t received =
          __shfl_xor_sync(kAllLanes, is_upper ? words[i] : words[i | bit], bit);
      words[i] = is_upper ? received : words[i];
      words[i | bit] = is_upper ? words[i | bit] : received;
    }
  }
}

template <class Shape>
struct PermutingEpilogue : Epilogue<Shape> {
  using Epilogue<Shape>::Epilogue;
  static constexpr int kRun = Permutation::kRun, kQuadCols = 4 * kRun;
  static_assert(Shape::kCols % kQuadCols == 0);

  JAXGEMM_DEVICE bool changes_accumulators(const Tile&) const { return false; }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) const {
    const Permutation& to = static_cast<const StepParams&>(this->params_).permutation;
    const Matrix& out = this->params_.output.out;
    uint16_t* matrix = static_cast<uint16_t*>(out.data) + to.outer.offset(tile.batch.outer) +
                       to.inner.offset(tile.batch.inner);
    int cols[Shape::kCols / kQuadCols];  // A run past the edge has a negative offset.
#pragma unroll
    for (int i = 0; i < Shape::kCols / kQuadCols; ++i) {
      const int col = tile.col + i * kQuadCols + lane_index() % 4 * kRun;
      cols[i] = col < out.cols ? to.col.offset(col) : -1;
    }
    with_constant(out.dtype == DType::kF16, [&](auto f16) {
#pragma unroll
      for (int half = 0; half < 2 * Shape::kPasses; ++half) {
        const FragmentPlace place = this->place_of(tile, half / 2);
        const int row = place.own_row() + half % 2 * 8;
        uint16_t* target = matrix + to.row.offset(row);
#pragma unroll
        for (int i = 0; i < Shape::kCols / kQuadCols; ++i) {
          uint32_t words[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const float* pair = accum[half / 2] + 16 * i + 4 * j + half % 2 * 2;
            words[j] = pack_pair<f16 ? DType::kF16 : DType::kBF16>(pair[0], pair[1]);
          }
          exchange_in_quad(words);
          if (row < place.row_end && cols[i] >= 0) {
            __stcs(reinterpret_cast<uint4*>(target + cols[i]), bit_cast<uint4>(words));
          }
        }
      }
    });
  }
};

template <class Mainloop>
struct EpilogueFor<Permuting<Mainloop>> {
  using Type = PermutingEpilogue<Permuting<Mainloop>>;
};

}  // namespace jaxgemm::sm90
