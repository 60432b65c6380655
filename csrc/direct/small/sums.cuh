// Takes a thread's accumulators through the epilogue, to their box in shared memory.
#pragma once

#include "direct/small/copy.cuh"
#include "direct/small/params.h"
#include "epilogue/fusion.cuh"
#include "formats/elements.cuh"

namespace jaxgemm::small {

template <class Element>
using AccumulatorOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

// An offset that makes any address negative.
constexpr int kOutside = -(1 << 24);

// `Places` knows where a thread's accumulators lie in a window. Its `find(box, rows, cols)` gives
// the offsets of their rows and columns in any box, or kOutside.
template <class Element, int kRows, int kCols, class Places, bool kIsPlain>
class Writer {
 public:
  using Accum = AccumulatorOf<Element>;
  using Sums = Accum[kRows][kCols];

  JAXGEMM_DEVICE Writer(const Params& params, const Window& w, bool is_last_part,
                        const Places& places)
      : params_(params),
        w_(w),
        places_(places),
        target_(is_last_part ? params.out : params.sums),
        start_(start_of(target_, w)),
        fuses_(params.fuses && is_last_part) {
    if constexpr (kKeepsOffsets) places.find(target_, rows_, cols_);
  }

  JAXGEMM_DEVICE void write(Sums& accum, int matrix) {
    if constexpr (kIsPlain)
      return write_as<Element, Places::kHasPairs>(accum, start_ + matrix * target_.strides[kBatch]);
    if (__builtin_expect(fuses_ || w_.origin[kDepth] > 0, false)) complete(accum, matrix);
    const int start = start_ + matrix * target_.strides[kBatch];
    if (sizeof(Element) == 2 ? target_.dtype == kTypeOf<Element> : !is_half(target_.dtype)) {
      write_as<Element, Places::kHasPairs>(accum, start);
    } else if constexpr (sizeof(Element) < 8) {
      with_element<Accum>(target_.dtype, [&](auto zero) {
        if constexpr (!std::is_same_v<decltype(zero), Element>)
          write_as<decltype(zero), false>(accum, start);
      });
    }
  }

 private:
  // A small tile's offsets serve many matrices. A large one's would take too many registers.
  static constexpr bool kKeepsOffsets =
      kRows * kCols <= 16 && (kRows * kCols <= 8 || !Places::kHasPairs);

  template <class T, bool kTriesPairs>
  JAXGEMM_DEVICE void write_as(const Sums& accum, int start) {
    if constexpr (kTriesPairs) {
      if (params_.writes_pairs) {
        // The columns then lie at constant offsets from each row's first.
        if constexpr (!kKeepsOffsets) places_.find_rows(target_, rows_);
        const int first = start + places_.first_col() * sizeof(T);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
#pragma unroll
          for (int j = 0; j < kCols; j += 2) {
            if (rows_[i] >= 0 && places_.has_col(j)) {
              set_shared_pair<T>(first + rows_[i] + 4 * j * sizeof(T), accum[i][j],
                                 accum[i][j + 1]);
            }
          }
        }
        return;
      }
    }
    if constexpr (!kKeepsOffsets) places_.find(target_, rows_, cols_);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        if (const int at = start + rows_[i] + cols_[j]; at >= 0) set_shared(at, T(accum[i][j]));
      }
    }
  }

  // Adds the earlier parts of K, and then computes what `fuse` does.
  JAXGEMM_DEVICE void complete(Sums& accum, int matrix) const {
    const Terms& terms = params_.terms;
    // This is a loop to keep the code short.
#pragma unroll 1
    for (int turn = w_.origin[kDepth] > 0 ? 0 : 1; turn < (fuses_ ? 3 : 1); ++turn) {
      if (turn == 1 && terms.end_of_factors > terms.first) apply_factors(accum, matrix);
      const int term = turn == 1 ? terms.c : terms.bias;
      if (turn > 0 && !term) continue;
      Accum weight = 1;
      if (turn == 1 && terms.beta)
        weight = shared<Accum>(start(params_.inputs[terms.beta], matrix));
      // As in BLAS, a beta of zero does not read c.
      if (weight != 0) add(accum, weight, turn ? params_.inputs[term] : params_.sums, matrix);
    }
    if (!fuses_) return;
    Output output;
    output.fusion.activation = params_.activation;
    output.out.dtype = params_.out.dtype;
    activate(reinterpret_cast<Accum(&)[kRows * kCols]>(accum), output, {});
  }

  JAXGEMM_DEVICE int start(const Box& box, int matrix) const {
    return start_of(box, w_) + matrix * box.strides[kBatch];
  }

  JAXGEMM_DEVICE void add(Sums& accum, Accum weight, const Box& box, int matrix) const {
    int rows[kRows], cols[kCols];
    places_.find(box, rows, cols);
    const int first = start(box, matrix);
    with_element<Accum>(box.dtype, [&](auto zero) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int j = 0; j < kCols; ++j) {
          const int at = first + rows[i] + cols[j];
          accum[i][j] += weight * Accum(at >= 0 ? shared<decltype(zero)>(at) : zero);
        }
      }
    });
  }

  // The factors multiply each other first, because one alone may take a sum out of range.
  JAXGEMM_DEVICE void apply_factors(Sums& accum, int matrix) const {
    Accum of_rows[kRows], of_cols[kCols];
    for (Accum& x : of_rows) x = 1;
    for (Accum& x : of_cols) x = 1;
#pragma unroll 1
    for (int term = params_.terms.first; term < params_.terms.end_of_factors; ++term) {
      const Box& box = params_.inputs[term];
      int rows[kRows], cols[kCols];
      places_.find(box, rows, cols);
      const auto scale = [&, first = start(box, matrix)](auto& factors, const auto& offsets) {
#pragma unroll
        for (int i = 0; i < sizeof(offsets) / sizeof(int); ++i) {
          factors[i] *= read_factor(first + max(offsets[i], 0), box.dtype);
        }
      };
      box.strides[kCol] ? scale(of_cols, cols) : scale(of_rows, rows);
    }
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i)
      accum[i / kCols][i % kCols] *= of_rows[i / kCols] * of_cols[i % kCols];
  }

  // A factor has the accumulator's type, unless it is the scale of an encoded operand.
  static JAXGEMM_DEVICE Accum read_factor(int at, DType dtype) {
    if (!std::is_same_v<Element, __nv_bfloat16> || dtype == DType::kF32) return shared<Accum>(at);
    return decode_wide_scale(shared<uint16_t>(at), dtype);
  }

  const Params& params_;
  const Window& w_;
  const Places& places_;
  const Box& target_;
  const int start_;
  const bool fuses_;
  int rows_[kRows], cols_[kCols];
};

}  // namespace jaxgemm::small
