// A gate, or its slopes, under the next tile's mainloop.
//
// In 16 bits a consumer only waits while its wgmmas run. So at the end of a tile it just parks its
// sums in its slots, in bf16, and then finishes a row or a few at each step. That also spreads the
// traffic, which every SM would otherwise start at the same moment.
#pragma once

#include "sm90/store/layer_steps.cuh"

namespace jaxgemm::sm90 {

template <class Shape>
class DeferringEpilogue : public StepEpilogue<Shape> {
  using StepEpilogue<Shape>::kPairs;
  static constexpr bool kIsSlope = Shape::kLayerStep == LayerStep::Kind::kSlope;
  static constexpr bool kIsScored = kIsSlope && Shape::kIsScored;
  static constexpr int kCols = Shape::kCols / Shape::kWeights;
  static constexpr int kUnitCols = 8, kLanesPerRow = kCols / kUnitCols;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
  static constexpr int kPrefetchedRows = 4;  // A step takes less time than a trip to memory.

 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile&) const {}

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& sums, const Tile& tile) {
    const StepParams& params = this->params();
    finish();
    this->with_place(tile, [&](const FragmentPlace& place) {
      start(place);
      uint32_t pairs[Shape::kCols / 4];
      if constexpr (kIsSlope) {
        if (!kIsScored && params.fuses) apply_factors(sums[0], params.output.fusion, place);
#pragma unroll
        for (int i = 0; i < Shape::kCols / 4; ++i) {
          pairs[i] = pack_pair<DType::kBF16>(sums[0][2 * i], sums[0][2 * i + 1]);
        }
      } else {
        add_terms_of_both(sums[0], params, place);
        with_gate(params.step.gate,
                  [&](auto gate) { round_both(sums[0], gate, pairs, pairs + kCols / 4); });
      }
      __syncwarp();
#pragma unroll
      for (int slot = 0; slot < Shape::kCols / SlotRing::kCols; ++slot) {
        SlotRing::fill(this->ring_.slot(slot), pairs + slot * kPairs);
      }
      __syncwarp();
    });
  }

  JAXGEMM_DEVICE void proceed() {
    if (row_ >= rows_) return;
    const LayerStep& step = this->params().step;
    const Matrix& out = this->params().output.out;
    const int row = row_ + lane_index() / kLanesPerRow, unit = lane_index() % kLanesPerRow;
    const uint8_t* parked = this->ring_.slot(unit / 8) + swizzled_offset(row, unit % 8 * 16);
    const Unit first = *reinterpret_cast<const Unit*>(parked);
    const auto put = [&](const Matrix& m, const uint32_t (&words)[4]) {
      if (row < own_rows_) *at(m, 0) = {words[0], words[1], words[2], words[3]};
    };
    with_gate(step.gate, [&](auto gate) {
      if constexpr (kIsSlope) {
        const Slopes slopes(gate, g_.words, u_.words, first.words, kIsScored ? score_ : 1);
        put(step.g_gradient, slopes.g);
        put(out, slopes.u);
        if constexpr (kIsScored) {
          put(step.hidden, slopes.hidden);
          slopes.store_score_part(step.score_parts, row < own_rows_, first_row_ + row,
                                  first_col_ + opaque(unit) * kUnitCols);
        }
      } else {
        const Unit second =
            *reinterpret_cast<const Unit*>(parked + kCols / SlotRing::kCols * kSlotBytes);
        Unit hidden;
#pragma unroll
        for (int i = 0; i < 4; ++i) hidden.words[i] = gate.hidden(first.words[i], second.words[i]);
        put(out, hidden.words);
        if (step.g) {
          put(step.g, first.words);
          put(step.u, second.words);
        }
      }
    });
    row_ += kRowsAtOnce;
    offset_ += kRowsAtOnce * out.row_stride;
    if constexpr (kIsSlope) {
      load();
      prefetch_row(kPrefetchedRows);
    }
  }

  JAXGEMM_DEVICE void finish() {
#pragma unroll 1
    while (row_ < rows_) proceed();
  }

 private:
  struct alignas(16) Unit {
    uint32_t words[4];
  };

  JAXGEMM_DEVICE void start(const FragmentPlace& place) {
    const int col = place.col + lane_index() % kLanesPerRow * kUnitCols;
    row_ = 0;
    if constexpr (kIsScored) {
      first_row_ = uniform(place.row);
      first_col_ = uniform(place.col);
    }
    rows_ = uniform(min(place.row_end - place.row, kFragmentRows));
    own_rows_ = col < place.col_end ? rows_ : 0;
    offset_ =
        this->params().output.out.offset(place.batch, place.row + lane_index() / kLanesPerRow, col);
    if constexpr (kIsSlope) {
      load();
#pragma unroll
      for (int ahead = kRowsAtOnce; ahead <= kPrefetchedRows; ahead += kRowsAtOnce)
        prefetch_row(ahead);
    }
  }

  // Every matrix lies as the result does.
  JAXGEMM_DEVICE uint4* at(const Matrix& m, int ahead) const {
    const int64_t offset = offset_ + ahead * this->params().output.out.row_stride;
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(m.data) + offset);
  }

  JAXGEMM_DEVICE bool has_row(int ahead) const {
    return row_ + lane_index() / kLanesPerRow + ahead < own_rows_;
  }

  JAXGEMM_DEVICE void load() {
    if (!has_row(0)) return;
    g_ = bit_cast<Unit>(__ldcs(at(this->params().step.g, 0)));
    u_ = bit_cast<Unit>(__ldcs(at(this->params().step.u, 0)));
    if constexpr (kIsScored) {
      const int row = first_row_ + row_ + lane_index() / kLanesPerRow;
      score_ = __ldg(this->params().step.scores.template at<const float>({}, row));
    }
  }

  JAXGEMM_DEVICE void prefetch_row(int ahead) const {
    if (!has_row(ahead)) return;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at(this->params().step.g, ahead)));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at(this->params().step.u, ahead)));
  }

  int row_ = 0, rows_ = 0;  // Of the parked fragment: the next, and how many lie in the result.
  int own_rows_ = 0;        // None, for a lane past its edge.
  int first_row_ = 0, first_col_ = 0;
  int64_t offset_ = 0;
  Unit g_ = {}, u_ = {};
  float score_ = 0;
};

template <class Shape, LayerStep::Kind kKind = Shape::kLayerStep>
using EpilogueOf = std::conditional_t<
    kKind == LayerStep::Kind::kNone || kKind == LayerStep::Kind::kPair, Epilogue<Shape>,
    std::conditional_t<
        Shape::kDefers, DeferringEpilogue<Shape>,
        std::conditional_t<kKind == LayerStep::Kind::kKeep, KeepingEpilogue<Shape>,
                           std::conditional_t<Shape::kSwapped, SwappedGatingEpilogue<Shape>,
                                              GatingEpilogue<Shape>>>>>;

template <class Shape>
using ParamsOf =
    std::conditional_t<Shape::kLayerStep == LayerStep::Kind::kNone, Params, StepParams>;

}  // namespace jaxgemm::sm90
