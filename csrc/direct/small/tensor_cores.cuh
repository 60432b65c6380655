// Multiplies small matrices from shared memory, a warp for each tile, with mma.
#pragma once

#include "direct/small/fragments.cuh"

namespace jaxgemm::small {

// With kCorrects, float32 is summed from three TF32 products.
template <class ElementType, int kRows, int kCols, bool kCorrects = false>
struct TensorCores {
  using Element = ElementType;
  using Accum = AccumulatorOf<Element>;
  static constexpr bool kIsLarge = kRows * kCols > 256;
  static constexpr Tile kTile{kRows, kCols, true, !kIsLarge ? 32 : kCorrects ? 16 : 20};
  static constexpr int kRegisters = kIsLarge ? (kCorrects ? 128 : 96) : 64;

  // It calls `await` once, as late as it can, before it reads the operands.
  template <bool kIsPlain, class Await>
  static JAXGEMM_DEVICE void multiply(const Params& params, const Window& w, bool is_last_part,
                                      Await&& await) {
    const Deal& deal = params.deal;
    const Box &a = params.operands[0], &b = params.operands[1];
    const int a_start = start_of(a, w), b_start = start_of(b, w);
    const int batch = w.extent[kBatch], depth = w.extent[kDepth];
    const auto rows_of = [&](int side, Axis axis) {
      const bool folds = !kIsPlain && deal.folds[side];
      return Rows{deal.rows_per_matrix[side], axis, folds, w.extent[axis] * (folds ? batch : 1)};
    };
    const Rows rows = rows_of(0, kRow), cols = rows_of(1, kCol);
    const bool uses_ldmatrix =
        min(int(params.reads[0]), int(params.reads[1])) >= int(Read::kAlongDepth);
    const int matrices = rows.folds || cols.folds ? 1 : batch;
    const int whole_depth = depth & -A::kStep, warp = warp_index();

#pragma unroll 1
    for (int dealt = 0; dealt == 0 || dealt < deal.count; dealt += blockDim.x / kWarpSize) {
      const int index = dealt + warp;
      const auto [band, across] = deal.across.divide(index);
      const Divisor::Result place = deal.down.divide(band);
      const int first_matrix = place.quotient, down = place.remainder;
      const int row = down * kRows, col = across * kCols;

      const A from_a(a, params.reads[0], rows, row);
      const B from_b(b, params.reads[1], cols, col);
      const Places places{rows, cols, row + lane_index() / 4, col + lane_index() % 4 * 2};
      Writer<Element, kDown, 2 * kAcross, Places, kIsPlain> writer(params, w, is_last_part, places);
      if (dealt == 0) await();
      if (index >= deal.count || row >= rows.count || col >= cols.count) continue;

      const auto each_matrix = [&](auto with_ldmatrix) {
#pragma unroll 1
        for (int matrix = first_matrix; matrix < matrices; matrix += deal.batch_step.value()) {
          const int at_a = a_start + matrix * a.strides[kBatch];
          const int at_b = b_start + matrix * b.strides[kBatch];
          Sums accum = {}, corrections = {}, promoted = {};
          const auto step = [&](auto is_last, int k) {
            typename A::Word of_a[kDown][A::kWords], of_b[kAcross][A::kWords];
            from_a.template read<is_last, with_ldmatrix>(of_a, at_a, k, depth - k);
            from_b.template read<is_last, with_ldmatrix>(of_b, at_b, k, depth - k);
            add_step(accum, corrections, of_a, of_b);
          };
#pragma unroll 1
          for (int k = 0; k < whole_depth; k += A::kStep) {
            if (kCorrects && k % kPromotedDepth == 0 && k > 0) promote(accum, promoted);
            step(std::false_type{}, k);
          }
          if (whole_depth < depth) step(std::true_type{}, whole_depth);
          if constexpr (kCorrects) correct(accum, corrections, promoted);
          writer.write(accum, matrix);
        }
      };
      if constexpr (kIsPlain && sizeof(Element) == 2) {
        with_constant(uses_ldmatrix, each_matrix);
      } else {
        each_matrix(std::false_type{});
      }
    }
  }

 private:
  static constexpr int kDown = kRows / 8, kAcross = kCols / 8;
  using A = Reader<Element, kDown, true>;
  using B = Reader<Element, kAcross, false>;
  using Sums = Accum[kDown][2 * kAcross];

  struct Places {
    static constexpr bool kHasPairs = true;

    const Rows &rows, &cols;
    int row, col;

    JAXGEMM_DEVICE int first_col() const { return col; }
    JAXGEMM_DEVICE bool has_col(int j) const { return 4 * j < cols.count - col; }

    JAXGEMM_DEVICE void find_rows(const Box& box, int (&offsets)[kDown]) const {
      rows.find<false>(offsets, box, [&](int i) { return row + 8 * i; });
    }

    JAXGEMM_DEVICE void find(const Box& box, int (&of_rows)[kDown],
                             int (&of_cols)[2 * kAcross]) const {
      find_rows(box, of_rows);
      cols.find<false>(of_cols, box, [&](int j) { return col + j / 2 * 8 + j % 2; });
    }
  };

  template <class OfA, class OfB>
  static JAXGEMM_DEVICE void add_product(Sums& accum, const OfA& a, const OfB& b) {
#pragma unroll
    for (int i = 0; i < kDown; i += 2) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        mma<Element>(accum[i] + 2 * j, accum[i + 1] + 2 * j, a[i], a[i + 1], b[j]);
      }
    }
  }

  // The tensor cores ignore a float32's low 13 bits, so it serves as its own high part.
  template <int kGroups>
  struct Tf32 {
    uint32_t high[kGroups][2], low[kGroups][2];

    JAXGEMM_DEVICE explicit Tf32(const float (&values)[kGroups][2]) {
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const float value = values[i / 2][i % 2];
        const uint32_t bits = __float_as_uint(value);
        high[i / 2][i % 2] = kCorrects ? bits : rounded_to_tf32(bits);
        low[i / 2][i % 2] = __float_as_uint(value - __uint_as_float(bits & 0xFFFFE000));
      }
    }
  };

  template <class OfA, class OfB>
  static JAXGEMM_DEVICE void add_step(Sums& accum, Sums& corrections, const OfA& a, const OfB& b) {
    if constexpr (std::is_same_v<Element, float>) {
      const Tf32<kDown> parts_of_a(a);
      const Tf32<kAcross> parts_of_b(b);
      if constexpr (kCorrects) add_product(corrections, parts_of_a.low, parts_of_b.high);
      add_product(accum, parts_of_a.high, parts_of_b.high);
      if constexpr (kCorrects) add_product(corrections, parts_of_a.high, parts_of_b.low);
    } else {
      add_product(accum, a, b);
    }
  }

  // The tensor cores round their sums toward zero, which adds up over a long K.
  static constexpr int kPromotedDepth = 64;

  static JAXGEMM_DEVICE void promote(Sums& accum, Sums& promoted) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) promoted[i][j] += accum[i][j], accum[i][j] = 0;
    }
  }

  // An infinite operand makes its correction NaN, where the sum alone is right.
  static JAXGEMM_DEVICE void correct(Sums& accum, const Sums& corrections, const Sums& promoted) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kAcross; ++j) {
        if (isfinite(corrections[i][j])) accum[i][j] += corrections[i][j];
        accum[i][j] += promoted[i][j];
      }
    }
  }
};

}  // namespace jaxgemm::small
