// A consumer warp's part of a float64 product. wgmma has no float64, so the operands reach the
// tensor cores through registers.
#pragma once

#include "sm90/float64/stages.cuh"

namespace jaxgemm::float64 {

// A lane's share of one instruction's operand: `kHeight` rows, by a whole k-tile.
template <int kHeight>
struct Operand {
  double values[kHeight / 2];
};

// Reads a warp's rows of A or B from a stage. An instruction takes 64 cycles, which leaves time to
// work out addresses. So the layout is a run-time value, and one mainloop serves all four.
class Reader {
 public:
  JAXGEMM_DEVICE Reader(const Matrix& m, int first_row) {
    const bool is_k_major = m.col_stride == 1;
    const int k = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row + 8 * i + lane_index() / 4;
      offsets_[i] = row / kSide * kSquareBytes + (is_k_major ? offset_in_square(row % kSide, k)
                                                             : offset_in_square(k, row % kSide));
    }
    k_step_ = uniform(is_k_major ? offset_in_square(0, 4) : offset_in_square(4, 0));
  }

  template <int kHeight>
  JAXGEMM_DEVICE void read(Operand<kHeight>& operand, uint32_t stage, int index) const {
    constexpr int kEights = kHeight / 8;
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) {
      const int down = index * kEights + i % kEights;
      const uint32_t offset =
          (offsets_[down % 2] ^ i / kEights * k_step_) + down / 2 * kSquareBytes;
      asm volatile("ld.shared.f64 %0, [%1];" : "=d"(operand.values[i]) : "r"(stage + offset));
    }
  }

 private:
  uint32_t offsets_[2];  // These find the lane's first elements in two groups of eight rows.
  uint32_t k_step_;      // XOR with a multiple of this moves along K, four elements at a time.
};

// This is the deepest of Hopper's three shapes, and the quickest by a few percent.
JAXGEMM_DEVICE void multiply_add(double* c, const Operand<16>& a, const Operand<8>& b) {
  const auto& x = a.values;
  const auto& y = b.values;
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(x[0]), "d"(x[1]), "d"(x[2]), "d"(x[3]), "d"(x[4]), "d"(x[5]), "d"(x[6]), "d"(x[7]),
        "d"(y[0]), "d"(y[1]), "d"(y[2]), "d"(y[3]));
}

// Sums `k_tiles` stages, of which there must be at least one.
//
// Every read runs a fragment ahead of its use, also from one stage into the next. There is no room
// for a second copy of B, so the last fragment replaces each part of B as soon as it has used it.
template <class Ring, int kFragments, int kCount>
JAXGEMM_DEVICE void multiply(double (&accum)[kFragments][kCount], Ring& ring, int k_tiles,
                             const Reader& a_rows, const Reader& b_rows) {
  constexpr int kAcross = kCount / 4;
  Operand<16> next_a;
  Operand<8> b[kAcross];
  uint32_t stage = ring.await_full();
  a_rows.read(next_a, stage, 0);
#pragma unroll
  for (int i = 0; i < kAcross; ++i) b_rows.read(b[i], stage, i);

  const auto multiply_k_tile = [&](bool has_next) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const bool is_last = fragment == kFragments - 1;
      const Operand<16> a = next_a;
#pragma unroll
      for (int i = 0; i < kAcross; ++i) {
        multiply_add(accum[fragment] + 4 * i, a, b[i]);
        if (is_last && i == 0) {
          ring.release();
          if (has_next) stage = ring.await_full();
        }
        if (is_last && !has_next) continue;
        if (i == 0) a_rows.read(next_a, stage, (fragment + 1) % kFragments);
        if (is_last) b_rows.read(b[i], stage, i);
      }
    }
  };
#pragma unroll 1
  for (; k_tiles > 1; --k_tiles) multiply_k_tile(true);
  multiply_k_tile(false);
}

}  // namespace jaxgemm::float64
