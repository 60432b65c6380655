// The step that turns logits into the exponentials of a softmax, and reduces each block of a row.
//
// The special-function units set its pace, at 16 exponentials a cycle on each SM, provided that it
// does not jump: a jump costs as much as a hundred instructions. So the usual tile takes one
// straight run of code, and everything else is a pass over the registers, ahead of that or after
// it.
#pragma once

#include <cfloat>

#include "sm90/store/deferred_steps.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
struct WithExponentials : Mainloop {
  using Mainloop::Mainloop;
  static constexpr LayerStep::Kind kLayerStep = LayerStep::Kind::kExponentials;
  static constexpr bool kIsConditional = true;
  static constexpr bool kQuantizes = Mainloop::kScaleBytes > 0;
  // A warp stores one block at a time, which leaves room for one more stage.
  static constexpr int kWarpSlots = kQuantizes ? 1 : 2;
  static constexpr int kStoreBytes =
      Mainloop::kConsumers * kWarpsPerGroup * kWarpSlots * kSlotBytes;

  static void check(const GemmProblem& p) {
    Mainloop::check(p);
    require(kQuantizes || !p.step.out_scales, "this kernel cannot quantize its result");
  }
};

// A thread's part of one block of kScaleBlock columns. It has two rows, which lie eight apart.
class LogitBlock {
 public:
  static constexpr int kCount = kScaleBlock / 2;

  // This is block `index` of a fragment.
  JAXGEMM_DEVICE LogitBlock(float* fragment, int index, const FragmentPlace& place,
                            const StepParams& params)
      : logits_(fragment + index * kCount),
        col_(place.col + index * kScaleBlock),
        row_(place.own_row() + 8 * (lane_index() % 4)),
        stores_(lane_index() % 4 < 2 & row_ < place.row_end & col_ < place.col_end),
        batch_(place.batch),
        offset_(params.step.row_sums.offset(batch_, row_, unsigned(place.col) / kScaleBlock) +
                index),
        options_(params.exponentials) {}

  // Which of the two rows an accumulator belongs to.
  static JAXGEMM_DEVICE constexpr int row_of(int i) { return i % 4 / 2; }

  JAXGEMM_DEVICE void apply_softcap() {
    const float cap = options_.softcap, inverse = __frcp_rn(cap);
#pragma unroll
    for (int i = 0; i < kCount; ++i) logits_[i] = cap * tanhf(logits_[i] * inverse);
  }

  JAXGEMM_DEVICE void fill_padding(float value) {
    if (col_ + kScaleBlock <= options_.width) return;
    const int cols_left = options_.width - own_col();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (FragmentPlace::across(i) >= cols_left) logits_[i] = value;
    }
  }

  JAXGEMM_DEVICE void store_logit_sums() const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[row_of(i)] += logits_[i];
    across_quad(sums, add);
    store(options_.logit_sums, sums);
  }

  // Stores each label's logit, and takes it out of the block. The first block also stores a zero
  // for each row that has no label.
  JAXGEMM_DEVICE void take_labels(const int (&labels)[2]) {
    const auto is_here = [&](int label) { return unsigned(max(label, 0) - col_) < kScaleBlock; };
    if (!__any_sync(kAllLanes, is_here(labels[0]) || is_here(labels[1]))) return;
    float found[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (labels[row_of(i)] == own_col() + FragmentPlace::across(i)) {
        found[row_of(i)] = logits_[i];
        logits_[i] = -INFINITY;
      }
    }
    across_quad(found, add);
    if (stores_ && is_here(own(labels)))
      *options_.label_logits.at<float>(batch_, row_) = own(found);
  }

  JAXGEMM_DEVICE void find_maxima(float (&maxima)[2]) const {
    maxima[0] = maxima[1] = -INFINITY;
#pragma unroll
    for (int i = 0; i < kCount; ++i) maxima[row_of(i)] = larger(maxima[row_of(i)], logits_[i]);
    across_quad(maxima, larger);
  }

  // As in JAX, the first of equal logits wins, and NaN is the largest.
  JAXGEMM_DEVICE void store_argmaxima(const float (&maxima)[2]) const {
    int cols[2] = {kScaleBlock, kScaleBlock};
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      const float logit = logits_[i];
      if (logit == maxima[row_of(i)] | logit != logit) cols[row_of(i)] = FragmentPlace::across(i);
    }
#pragma unroll
    for (int& col : cols) col += own_col();
    across_quad(cols, [](int x, int y) { return min(x, y); });
    store(options_.maxima, maxima);
    store(options_.argmaxima, cols);
  }

  // Returns exp(logit - offset) * 2^shift. Subtracting first keeps that exact for large logits.
  static JAXGEMM_DEVICE float exponential(float logit, float offset, float shift = 0) {
    float result = fmaf(logit - offset, float(M_LOG2E), shift);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
  }

  // Calls `use(i, left, right)` with each pair of exp(logit - its row's maximum) * 2^kShift, times
  // any softcap's derivative. Then stores the log-sum-exp, which so never overflows.
  template <bool kCapped, int kShift, class F>
  JAXGEMM_DEVICE void exponentiate(const float (&maxima)[2], const Matrix& totals, F&& use) const {
    const float inverse_cap = kCapped ? __frcp_rn(options_.softcap) : 0;
    const float tops[] = {fmaxf(maxima[0], -FLT_MAX), fmaxf(maxima[1], -FLT_MAX)};
    float sums[2] = {};
    const auto value = [&](int i) {
      const float e = exponential(logits_[i], tops[row_of(i)], kShift);
      const float ratio = logits_[i] * inverse_cap;
      sums[row_of(i)] += e;
      return kCapped ? e * fmaxf(fmaf(-ratio, ratio, 1), 0) : e;
    };
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float left = value(2 * i), right = value(2 * i + 1);
      use(i, left, right);
    }
    across_quad(sums, add);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      sums[row] = maxima[row] + __logf(sums[row] * (1.0f / (1 << kShift)));
    store(totals, sums);
  }

  // Stores this block's number for each row. This is predicated by hand, since ptxas would jump.
  template <class T>
  JAXGEMM_DEVICE void store(const Matrix& m, const T (&of_rows)[2]) const {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(
                     static_cast<T*>(m.data) + offset_),
                 "r"(bit_cast<uint32_t>(own(of_rows))), "r"(int{stores_}));
  }

 private:
  JAXGEMM_DEVICE int own_col() const { return col_ + lane_index() % 4 * 2; }

  // Of the four lanes that share two rows, the first stores the upper and the second the lower.
  template <class T>
  static JAXGEMM_DEVICE T own(const T (&of_rows)[2]) {
    return lane_index() % 4 ? of_rows[1] : of_rows[0];
  }

  static JAXGEMM_DEVICE float add(float x, float y) { return x + y; }

  // Unlike fmaxf, this keeps NaN.
  static JAXGEMM_DEVICE float larger(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  }

  // Those four lanes combine their parts in a fixed order.
  template <class T, class F>
  static JAXGEMM_DEVICE void across_quad(T (&of_rows)[2], F combine) {
#pragma unroll
    for (T& x : of_rows) {
      x = combine(x, __shfl_xor_sync(kAllLanes, x, 1));
      x = combine(x, __shfl_xor_sync(kAllLanes, x, 2));
    }
  }

  float* const logits_;
  const int col_, row_;
  const bool stores_;
  const BatchIndex batch_;
  const int64_t offset_;  // All the matrices that have a number for each block share one layout.
  const Exponentials& options_;
};

template <class Shape>
class ExponentialsEpilogue : public StepEpilogue<Shape> {
  using StepEpilogue<Shape>::kPairs;
  static constexpr int kBlocks = Shape::kCols / kScaleBlock;
  static constexpr int kSlotsPerBlock = kScaleBlock / SlotRing::kCols;
  // Only ping-pong's consumers have the registers to hold their Rows through a mainloop.
  static constexpr bool kLoadsEarly = Shape::kPingPongConsumers > 1;
  static_assert(Shape::kCols % kScaleBlock == 0 && Shape::kPasses <= 2);

 public:
  using StepEpilogue<Shape>::StepEpilogue;

  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    StepEpilogue<Shape>::prefetch(tile);
#pragma unroll
    for (int pass = 0; pass < Shape::kPasses; ++pass) {
      const FragmentPlace place = this->place_of(tile, pass);
      if constexpr (kLoadsEarly) {
        rows_[pass] = load_rows(place);
      } else {
        const Exponentials& options = this->params().exponentials;
        const int row = min(place.row + lane_index() % kFragmentRows, place.row_end - 1);
        const bool of_labels = lane_index() < kFragmentRows || !options.offsets;
        const Matrix& m = of_labels ? options.labels : options.offsets;
        asm volatile("prefetch.global.L1 [%0];" ::"l"(m.at<uint32_t>(place.batch, row)));
      }
    }
  }

  // The passes share their code, so that it stays in the instruction cache.
  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) {
    constexpr int kLast = Shape::kPasses - 1;
    this->wait_for_borrowed_slots();
#pragma unroll 1
    for (int pass = 0; pass <= kLast; ++pass) {
      const FragmentPlace place = this->place_of(tile, pass);
      if (this->is_own(place, pass))
        store_pass(accum[0], place, kLoadsEarly ? rows_[0] : load_rows(place));
      if (pass == kLast) break;
      rows_[0] = rows_[kLast];
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) accum[0][i] = accum[kLast][i];
    }
  }

 private:
  // What belongs to a thread's two rows.
  struct Rows {
    int labels[2];
    float offsets[2];
  };

  JAXGEMM_DEVICE Rows load_rows(const FragmentPlace& place) const {
    const Exponentials& options = this->params().exponentials;
    Rows rows = {};
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = min(place.own_row() + 8 * lower, place.row_end - 1);
      rows.labels[lower] = __ldg(options.labels.at<const int>(place.batch, row));
      if (options.offsets)
        rows.offsets[lower] = __ldg(options.offsets.at<const float>(place.batch, row));
    }
    return rows;
  }

  JAXGEMM_DEVICE void store_pass(typename Shape::Fragment& accum, const FragmentPlace& place,
                                 const Rows& rows) const {
    const StepParams& params = this->params();
    const Exponentials& options = params.exponentials;
    float maxima[kBlocks][2];
    const auto for_each_block = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) body(LogitBlock(accum, i, place, params), i);
    };
    prepare_logits(accum, place, rows.labels);
    for_each_block([&](const LogitBlock& block, int i) { block.find_maxima(maxima[i]); });
    if (__builtin_expect(bool(options.argmaxima), false))
      for_each_block([&](const LogitBlock& block, int i) { block.store_argmaxima(maxima[i]); });
    if (options.offsets) {
      const bool quantizes = Shape::kQuantizes && params.step.out_scales;
      with_constant(options.softcap == 0, [&](auto is_plain) {
        with_constant(quantizes, [&](auto in_fp8) {
          for_each_block([&](const LogitBlock& block, int i) {
            if constexpr (in_fp8) {
              store_quantized<!is_plain>(block, rows.offsets, maxima[i], place, i * kScaleBlock);
            } else {
              store_rounded<!is_plain>(block, rows.offsets, maxima[i], place, i * kScaleBlock);
            }
          });
        });
      });
    } else {
      for_each_block([&](const LogitBlock& block, int i) {
        block.exponentiate<false, 0>(maxima[i], params.step.row_sums, [](int, float, float) {});
      });
    }
  }

  // Leaves the logits that count, and -infinity in place of the others.
  JAXGEMM_DEVICE void prepare_logits(typename Shape::Fragment& accum, const FragmentPlace& place,
                                     const int (&labels)[2]) const {
    const StepParams& params = this->params();
    const Exponentials& options = params.exponentials;
    const auto is_here = [&](int label) {
      return unsigned(max(label, 0) - place.col) < Shape::kCols;
    };
    const bool has_options = params.fuses | options.softcap > 0 | bool(options.logit_sums);
    const bool is_padded = place.col + Shape::kCols > options.width;
    const bool has_work = has_options | is_padded | is_here(labels[0]) | is_here(labels[1]);
    if (__builtin_expect(!__any_sync(kAllLanes, has_work), true)) return;

    if (params.fuses) fuse_terms(accum, params.output, place);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      LogitBlock block(accum, i, place, params);
      if (options.softcap > 0) block.apply_softcap();
      if (options.logit_sums) {
        block.fill_padding(0);
        block.store_logit_sums();
      }
      block.fill_padding(-INFINITY);
      block.take_labels(labels);
    }
  }

  template <bool kCapped>
  JAXGEMM_DEVICE void store_rounded(const LogitBlock& block, const float (&offsets)[2],
                                    const float (&maxima)[2], const FragmentPlace& place,
                                    int across) const {
    const float scales[] = {LogitBlock::exponential(maxima[0], offsets[0]),
                            LogitBlock::exponential(maxima[1], offsets[1])};
    uint32_t pairs[kSlotsPerBlock * kPairs];
    block.exponentiate<kCapped, 0>(
        maxima, this->params().step.row_sums, [&](int i, float x, float y) {
          pairs[i] = pack_pair<DType::kBF16>(x * scales[i % 2], y * scales[i % 2]);
        });
#pragma unroll
    for (int first = 0; first < kSlotsPerBlock; first += Shape::kWarpSlots) {
      send(place, across + first * SlotRing::kCols, [&](uint8_t* slot, int index) {
        SlotRing::fill(slot, pairs + (first + index) * kPairs);
      });
    }
  }

  // Offsetting by the block's own maximum gives the codes at once, with no division by a scale.
  template <bool kCapped>
  JAXGEMM_DEVICE void store_quantized(const LogitBlock& block, const float (&offsets)[2],
                                      const float (&maxima)[2], const FragmentPlace& place,
                                      int across) const {
    constexpr int kLog2OfLargestCode = 8;
    const LayerStep& step = this->params().step;
    const float scales[] = {LogitBlock::exponential(maxima[0], offsets[0], -kLog2OfLargestCode),
                            LogitBlock::exponential(maxima[1], offsets[1], -kLog2OfLargestCode)};
    block.store(step.out_scales, scales);
    uint16_t pairs[LogitBlock::kCount / 2];
    block.exponentiate<kCapped, kLog2OfLargestCode>(
        maxima, step.row_sums, [&](int i, float x, float y) {
          pairs[i] = __nv_cvt_float2_to_fp8x2({x, y}, __NV_SATFINITE, __NV_E4M3);
        });
    send(place, across,
         [&](uint8_t* slot, int) { SlotRing::fill_bytes(slot, [&](int i) { return pairs[i]; }); });
  }

  // Calls `fill` for each of the warp's slots, once they are free, and sends them to the result.
  template <class F>
  JAXGEMM_DEVICE void send(const FragmentPlace& place, int across, F&& fill) const {
    const StepParams& params = this->params();
    uint8_t* slots = uniform(shared_memory() + params.slots_offset +
                             this->warp_ * Shape::kWarpSlots * kSlotBytes);
    StagedStore<Shape>::wait_until_drained();
#pragma unroll
    for (int i = 0; i < Shape::kWarpSlots; ++i) fill(slots + i * kSlotBytes, i);
    cute::tma_store_fence();
    __syncwarp();
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int i = 0; i < Shape::kWarpSlots; ++i) {
        const int col = place.col + across + i * SlotRing::kCols;
        store_box(params.slot_map, slots + i * kSlotBytes,
                  {params.store, place.batch, col, place.row});
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  Rows rows_[Shape::kPasses];
};

template <class Mainloop>
struct EpilogueFor<WithExponentials<Mainloop>> {
  using Type = ExponentialsEpilogue<WithExponentials<Mainloop>>;
};

}  // namespace jaxgemm::sm90
