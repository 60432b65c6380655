// Reads the fragments of mma from a box with any strides, and multiplies them.
//
// A row past the window's last repeats that one, and reaches only sums that are not kept. Past the
// end of K both operands are zero, so that no NaN comes in from a neighbouring matrix.
#pragma once

#include "common/mma.cuh"
#include "direct/small/sums.cuh"

namespace jaxgemm::small {

// One operand's rows in a window. They run on through the matrices if the batch is folded.
struct Rows {
  const ShortDivisor& per_matrix;
  Axis axis;
  bool folds;
  int count;

  // Gives the offset of each `row(i)`. With kClamps, those past the end repeat the last.
  template <bool kClamps, int kCount, class F>
  JAXGEMM_DEVICE void find(int (&offsets)[kCount], const Box& box, F&& row) const {
    with_constant(__builtin_expect(folds, false), [&](auto is_folded) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int own = kClamps ? min(row(i), count - 1) : row(i);
        const auto [matrix, within] = is_folded ? per_matrix.divide(own) : Divisor::Result{0, own};
        offsets[i] = matrix * box.strides[kBatch] + within * box.strides[axis];
        if (!kClamps && own >= count) offsets[i] = kOutside;
      }
    });
  }
};

// A lane's part of kGroups groups of 8 rows. For each it holds kWords words along K.
template <class Element, int kGroups, bool kIsA, bool kIsHalf = sizeof(Element) == 2>
class Reader {
 public:
  static constexpr int kWords = sizeof(Element) == 8 ? 1 : 2, kStep = 4 * kWords;
  using Word = Element;

  JAXGEMM_DEVICE Reader(const Box& box, Read, const Rows& rows, int first)
      : stride_(box.strides[kDepth]) {
    rows.find<true>(rows_, box, [&](int i) { return first + 8 * i + lane_index() / 4; });
    for (int& row : rows_) row += lane_index() % 4 * stride_;
  }

  // `left` is the depth from `k` on, which only the last step looks at.
  template <bool kIsLast, bool kUsesLdmatrix>
  JAXGEMM_DEVICE void read(Word (&words)[kGroups][kWords], int start, int k, int left) const {
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      const bool is_inside = !kIsLast || 4 * j + lane_index() % 4 < left;
      const int at = start + (k + 4 * j) * stride_;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) words[i][j] = is_inside ? shared<Word>(at + rows_[i]) : 0;
    }
  }

 private:
  int rows_[kGroups];
  const int stride_;
};

template <class Element, int kGroups, bool kIsA>
class Reader<Element, kGroups, kIsA, true> {
 public:
  static constexpr int kWords = 2, kStep = 16;
  using Word = uint32_t;

  JAXGEMM_DEVICE Reader(const Box& box, Read how, const Rows& rows, int first)
      : stride_(box.strides[kDepth]), how_(how) {
    // For ldmatrix, each 8 lanes point at 8 x 8 elements, in the order of mma's registers.
    const int lane = lane_index(), first_bit = lane & 8, second_bit = lane / 2 & 8;
    const int next_group = kIsA ? first_bit : second_bit,
              later_half = kIsA ? second_bit : first_bit;
    const bool is_along_rows = how == Read::kAlongRows, gathers = how < Read::kAlongDepth;
    const int row = gathers ? lane / 4 : next_group + (is_along_rows ? 0 : lane % 8);
    const int last = rows.count - (is_along_rows ? 8 : 1);
    k_ = gathers ? lane % 4 * 2 : later_half + (is_along_rows ? lane % 8 : 0);
    rows.find<true>(rows_, box, [&](int i) { return min(first + 8 * i + row, last); });
  }

  template <bool kIsLast, bool kUsesLdmatrix>
  JAXGEMM_DEVICE void read(Word (&words)[kGroups][kWords], int start, int k, int left) const {
    const auto at = [&](int more) {
      return start + (k + (!kIsLast || k_ + more < left ? k_ + more : 0)) * stride_;
    };
    if (kUsesLdmatrix || how_ >= Read::kAlongDepth) {
      how_ == Read::kAlongDepth ? load_matrices<false>(words, at(0))
                                : load_matrices<true>(words, at(0));
    } else {
      with_constant(how_ == Read::kPairs, [&](auto in_pairs) {
#pragma unroll
        for (int j = 0; j < kWords; ++j) {
          const int low = at(8 * j), high = at(8 * j + 1);
#pragma unroll
          for (int i = 0; i < kGroups; ++i) {
            words[i][j] = in_pairs ? shared<Word>(low + rows_[i])
                                   : __byte_perm(shared<uint16_t>(low + rows_[i]),
                                                 shared<uint16_t>(high + rows_[i]), 0x5410);
          }
        }
      });
    }
    if constexpr (kIsLast) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        const int inside = left - 8 * j - lane_index() % 4 * 2;
        const uint32_t mask = inside >= 2 ? 0xFFFFFFFF : inside == 1 ? 0xFFFF : 0;
#pragma unroll
        for (int i = 0; i < kGroups; ++i) words[i][j] &= mask;
      }
    }
  }

 private:
  template <bool kTransposes>
  JAXGEMM_DEVICE void load_matrices(Word (&words)[kGroups][kWords], int at) const {
#pragma unroll
    for (int i = 0; i + 1 < kGroups; i += 2) {
      Word &second = words[i + kIsA][!kIsA], &third = words[i + !kIsA][kIsA];
      load_four<kTransposes>(at + rows_[i], words[i][0], second, third, words[i + 1][1]);
    }
    if constexpr (kGroups % 2) {
      load_two<kTransposes>(at + rows_[kGroups - 1], words[kGroups - 1][0], words[kGroups - 1][1]);
    }
  }

  int rows_[kGroups], k_;
  const int stride_;
  const Read how_;
};

// Adds the product of two groups of A's rows and one of B's. `upper` and `lower` each point at two
// neighbouring sums.
template <class Element>
JAXGEMM_DEVICE void mma(float* upper, float* lower, const uint32_t (&a_upper)[2],
                        const uint32_t (&a_lower)[2], const uint32_t (&b)[2]) {
  const uint32_t a[] = {a_upper[0], a_lower[0], a_upper[1], a_lower[1]};
  mma_16x8<Element>(upper, lower, a, b);
}

template <class Element>
JAXGEMM_DEVICE void mma(double* upper, double* lower, const double (&a_upper)[1],
                        const double (&a_lower)[1], const double (&b)[1]) {
  const auto eight_rows = [&](double* sums, double a) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[0]), "+d"(sums[1])
        : "d"(a), "d"(b[0]));
  };
  eight_rows(upper, a_upper[0]);
  eight_rows(lower, a_lower[0]);
}

}  // namespace jaxgemm::small
