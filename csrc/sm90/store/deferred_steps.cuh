// Computes a layer's activation or gate, or its derivatives, during the next tile's mainloop.
//
// With 16-bit operands, a consumer has nothing to do while its wgmmas run. So at the end of a tile
// it only parks its accumulators in its slots, in bf16, and then finishes a part of them at each
// k-tile of the next. That also spreads out the traffic, which every SM would otherwise start at
// the same moment.
#pragma once

#include "sm90/store/layer_steps.cuh"

namespace jaxgemm::sm90 {

// `Step::start` rounds the accumulators and sets `turns_`, and each call of `Step::take_turn`
// finishes one part of them.
template <class Shape, class Step>
class DeferringEpilogue : public StepEpilogue<Shape> {
 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile&) const {}

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    finish();
    this->with_place(tile, [&](const FragmentPlace& place) {
      uint32_t pairs[Shape::kCols / 4];
      turn_ = 0;
      static_cast<Step*>(this)->start(accum[0], place, pairs);
      __syncwarp();
#pragma unroll
      for (int slot = 0; slot < Shape::kCols / SlotRing::kCols; ++slot) {
        SlotRing::fill(this->ring_.slot(slot), pairs + slot * SlotRing::kPairs);
      }
      __syncwarp();
    });
  }

  JAXGEMM_DEVICE void proceed() {
    if (turn_ < turns_) static_cast<Step*>(this)->take_turn();
  }

  JAXGEMM_DEVICE void finish() {
#pragma unroll 1
    while (turn_ < turns_) proceed();
  }

 protected:
  template <int kCount>
  struct alignas(4 * kCount) Words {
    uint32_t words[kCount];
  };

  template <int kCount>
  JAXGEMM_DEVICE Words<kCount> parked(int row, unsigned col) const {
    const uint8_t* slot = this->ring_.slot(col / SlotRing::kCols);
    return *reinterpret_cast<const Words<kCount>*>(slot +
                                                   swizzled_offset(row, col % SlotRing::kCols * 2));
  }

  // Every matrix has the result's layout, so one offset serves them all.
  template <class T>
  static JAXGEMM_DEVICE T* at(const Matrix& m, int64_t offset) {
    return reinterpret_cast<T*>(static_cast<uint16_t*>(m.data) + offset);
  }

  int turn_ = 0, turns_ = 0;
};

template <class Shape>
class DeferredGate : public DeferringEpilogue<Shape, DeferredGate<Shape>> {
  using Base = DeferringEpilogue<Shape, DeferredGate>;
  static constexpr bool kHasGate = Shape::kLayerStep == LayerStep::Kind::kGate;
  static constexpr int kCols = Shape::kCols / Shape::kWeights, kUnitCols = 8,
                       kLanesPerRow = kCols / kUnitCols;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;

 public:
  using Base::Base;

  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    if constexpr (!kHasGate) bias_.load(this->params().output.fusion.bias, tile);
  }

  JAXGEMM_DEVICE void start(typename Shape::Fragment& accum, const FragmentPlace& place,
                            uint32_t* pairs) {
    const StepParams& params = this->params();
    const int rows = uniform(min(place.row_end - place.row, kFragmentRows));
    const int col = place.col + lane_index() % kLanesPerRow * kUnitCols;
    this->turns_ = ceil_div(rows, kRowsAtOnce);
    own_rows_ = col < place.col_end ? rows : 0;
    const int row = place.row + lane_index() / kLanesPerRow;
    offset_ = params.output.out.offset(place.batch, row, col);
    if constexpr (kHasGate) {
      add_terms_of_both(accum, params, place);
      with_gate<kHasGate, kHasPlainGelu<Shape>>(
          params.step.gate, [&](auto gate) { round_both(accum, gate, pairs, pairs + kCols / 4); });
    } else {
      bias_.add_with_factors(accum, params.output.fusion, place);
      round_fragment(accum, pairs);
    }
  }

  JAXGEMM_DEVICE void take_turn() {
    const LayerStep& step = this->params().step;
    const Matrix& out = this->params().output.out;
    const int row = this->turn_++ * kRowsAtOnce + lane_index() / kLanesPerRow;
    const int col = lane_index() % kLanesPerRow * kUnitCols;
    const auto g = this->template parked<4>(row, col),
               u = this->template parked<4>(row, kHasGate * kCols + col);
    auto hidden = g;
    with_gate<kHasGate, kHasPlainGelu<Shape>>(step.gate, [&](auto gate) {
#pragma unroll
      for (int i = 0; i < 4; ++i) hidden.words[i] = gate.hidden(g.words[i], u.words[i]);
    });
    const auto put = [&](const Matrix& m, auto unit) {
      if (row < own_rows_) __stwb(Base::template at<uint4>(m, offset_), bit_cast<uint4>(unit));
    };
    put(out, hidden);
    if (step.u) {
      if constexpr (kHasGate) put(step.g, g);
      put(step.u, u);
    }
    offset_ += kRowsAtOnce * out.row_stride;
  }

 private:
  int own_rows_ = 0;  // This is 0 for a lane past the result's edge.
  int64_t offset_ = 0;
  EarlyBias<Shape::kCols> bias_;
};

// A turn takes one block of one row, or with no gate the whole row. More would outlast a k-tile,
// and hold up the tensor cores.
template <class Shape>
class DeferredGateDerivatives : public DeferringEpilogue<Shape, DeferredGateDerivatives<Shape>> {
  using Base = DeferringEpilogue<Shape, DeferredGateDerivatives>;
  static constexpr bool kHasGate = Shape::kLayerStep == LayerStep::Kind::kGateDerivative;
  static constexpr int kTurnCols = kHasGate ? kScaleBlock : Shape::kCols;
  using Own = GateDerivatives<kTurnCols / kWarpSize>;
  using Vector = std::conditional_t<Own::kWords == 4, uint4, uint2>;
  using Unit = typename Base::template Words<Own::kWords>;
  static constexpr unsigned kBlocks = Shape::kCols / kTurnCols;
  // A k-tile is shorter than a trip to memory, so loads are prefetched this many rows ahead.
  static constexpr int kPrefetchedRows = 4 / kBlocks;

 public:
  using Base::Base;

  // Prefetches the first few rows, which `fetch` never reaches ahead to.
  JAXGEMM_DEVICE void prefetch(const Tile& tile) const {
    const StepParams& params = this->params();
    const FragmentPlace place = this->place_of(tile, 0);
    const int row = place.row + lane_index() / 8, col = place.col + lane_index() % 4 * 64;
    if (row >= min(place.row + kPrefetchedRows, place.row_end)) return;
    if (col >= min(place.col + Shape::kCols, place.col_end)) return;
    const Matrix& m = kHasGate && lane_index() & 4 ? params.step.g : params.step.u;
    prefetch_to_l2(Base::template at<char>(m, params.output.out.offset(place.batch, row, col)));
  }

  JAXGEMM_DEVICE void start(typename Shape::Fragment& accum, const FragmentPlace& place,
                            uint32_t* pairs) {
    const StepParams& params = this->params();
    this->turns_ = uniform(min(place.row_end - place.row, kFragmentRows) * kBlocks);
    first_row_ = uniform(place.row);
    first_col_ = place.col + lane_index() * Own::kCols;
    offset_ = params.output.out.offset(place.batch, place.row, first_col_);
    fetch();
    if constexpr (!kHasGate) {
      const Matrix& sums = params.step.row_sums;
      sums_target_ = reinterpret_cast<float4*>(
          sums.at<float>(place.batch, place.row / kSummedRows, first_col_));
#pragma unroll
      for (float& sum : sums_) sum = 0;
    }
    if (!Shape::kIsScored && params.fuses) apply_factors(accum, params.output.fusion, place);
    round_fragment(accum, pairs);
  }

  JAXGEMM_DEVICE void take_turn() {
    const LayerStep& step = this->params().step;
    const Matrix& out = this->params().output.out;
    const Unit accum =
        this->template parked<Own::kWords>(row(), across() + lane_index() * Own::kCols);
    Own derivatives;
    with_gate<kHasGate, kHasPlainGelu<Shape>>(step.gate, [&](auto gate) {
      derivatives = Own(gate, g_.words, u_.words, accum.words, Shape::kIsScored ? score_ : 1);
    });
    const auto put = [&](const Matrix& m, const uint32_t (&words)[Own::kWords]) {
      __stwb(Base::template at<Vector>(m, offset_), bit_cast<Vector>(words));
    };
    if (is_inside()) {
      if constexpr (kHasGate) put(step.g_gradient, derivatives.g);
      put(out, derivatives.u);
      if constexpr (Shape::kIsScored) put(step.hidden, derivatives.hidden);
    }
    if constexpr (Shape::kIsScored) {
      derivatives.store_score_part(step.row_sums, is_inside(), first_row_ + row(),
                                   first_col_ + across());
    }
    ++this->turn_;
    if constexpr (!kHasGate) add_to_column_sums(derivatives.u);
    offset_ += across() > 0 ? kTurnCols : out.row_stride + kTurnCols - Shape::kCols;
    fetch();
  }

 private:
  JAXGEMM_DEVICE int row() const { return this->turn_ / kBlocks; }
  JAXGEMM_DEVICE int across() const { return this->turn_ % kBlocks * kTurnCols; }
  JAXGEMM_DEVICE bool is_inside() const { return first_col_ + across() < this->params().cols; }

  // A lane has the same columns in every row. It stores their sums after the fragment's last.
  JAXGEMM_DEVICE void add_to_column_sums(const uint32_t (&pairs)[Own::kWords]) {
    static_assert(kSummedRows == kFragmentRows);
#pragma unroll
    for (int i = 0; i < Own::kWords; ++i) {
      const float2 two = unpack_pair<DType::kBF16>(pairs[i]);
      sums_[2 * i] += two.x;
      sums_[2 * i + 1] += two.y;
    }
    if (this->turn_ < this->turns_ || !is_inside() || !this->params().step.row_sums) return;
#pragma unroll
    for (int i = 0; i < Own::kCols; i += 4) {
      __stwb(sums_target_ + i / 4, float4{sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]});
    }
  }

  // Loads what the next turn needs, and prefetches to L2 what a later one does.
  JAXGEMM_DEVICE void fetch() {
    const LayerStep& step = this->params().step;
    if (this->turn_ >= this->turns_ || !is_inside()) return;
    if constexpr (kHasGate) g_ = bit_cast<Unit>(__ldcs(Base::template at<Vector>(step.g, offset_)));
    u_ = bit_cast<Unit>(__ldcs(Base::template at<Vector>(step.u, offset_)));
    if constexpr (Shape::kIsScored)
      score_ = __ldg(static_cast<const float*>(step.scores.data) + first_row_ + row());
    if (this->turn_ + kPrefetchedRows * kBlocks >= this->turns_) return;
    const int64_t later = offset_ + kPrefetchedRows * this->params().output.out.row_stride;
    if constexpr (kHasGate) prefetch_to_l2(Base::template at<char>(step.g, later));
    prefetch_to_l2(Base::template at<char>(step.u, later));
  }

  int first_row_ = 0, first_col_ = 0;
  int64_t offset_ = 0;
  Unit g_ = {}, u_ = {};
  float score_ = 0;
  float sums_[Own::kCols] = {};
  float4* sums_target_ = nullptr;
};

template <class Shape, LayerStep::Kind kKind = Shape::kLayerStep>
using BuiltInEpilogue = std::conditional_t<
    kKind == LayerStep::Kind::kNone || kKind == LayerStep::Kind::kPair, Epilogue<Shape>,
    std::conditional_t<
        Shape::kDefers,
        std::conditional_t<kKind == LayerStep::Kind::kGate || kKind == LayerStep::Kind::kActivation,
                           DeferredGate<Shape>, DeferredGateDerivatives<Shape>>,
        std::conditional_t<kKind == LayerStep::Kind::kSavePreActivation,
                           PreActivationEpilogue<Shape>,
                           std::conditional_t<Shape::kSwapped, SwappedGatingEpilogue<Shape>,
                                              GatingEpilogue<Shape>>>>>;

// A step in a header of its own specialises this for its mainloop.
template <class Shape>
struct EpilogueFor {
  using Type = BuiltInEpilogue<Shape>;
};

template <class Shape>
using EpilogueOf = typename EpilogueFor<Shape>::Type;

template <class Shape>
using ParamsOf = std::conditional_t<Shape::kLayerStep == LayerStep::Kind::kNone &&
                                        Shape::kOperandParts == 0 && !Shape::kIsStreamK,
                                    Params, StepParams>;

}  // namespace jaxgemm::sm90
