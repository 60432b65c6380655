// Multiplies tiny matrices from shared memory, a thread for each tile.
#pragma once

#include "direct/loops.cuh"
#include "direct/small/sums.cuh"

namespace jaxgemm::small {

// A tile's rows and columns are spread evenly over the matrix, so that neighbouring lanes read
// neighbouring ones. Several lanes can share a tile, and take turns along K.
template <class ElementType, int kRows, int kCols>
struct CudaCores {
  using Element = ElementType;
  using Accum = AccumulatorOf<Element>;
  static constexpr Tile kTile{kRows, kCols, false, kRows * kCols > 9 ? 24 : 32};
  static constexpr int kRegisters =
      kRows * kCols > 9 ? (sizeof(Accum) == 8 ? 128 : 80) : (sizeof(Accum) == 8 ? 88 : 64);

  // It calls `await` once, as late as it can, before it reads the operands.
  template <bool kIsPlain, class Await>
  static JAXGEMM_DEVICE void multiply(const Params& params, const Window& w, bool is_last_part,
                                      Await&& await) {
    const Deal& deal = params.deal;
    const Box &a = params.operands[0], &b = params.operands[1];
    const int a_start = start_of(a, w), b_start = start_of(b, w);
    const int lanes = 1 << deal.lanes_shift, part = threadIdx.x & (lanes - 1);

    // Whole warps stay in these loops, because the shuffles need every lane.
#pragma unroll 1
    for (int dealt = 0; dealt == 0 || dealt < deal.count; dealt += blockDim.x) {
      const int index = dealt + threadIdx.x;
      const Places places = place(deal, w, index >> deal.lanes_shift);
      int a_rows[kRows], b_rows[kCols];
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        a_rows[i] = a_start + min(places.row(i), w.extent[kRow] - 1) * a.strides[kRow];
#pragma unroll
      for (int j = 0; j < kCols; ++j)
        b_rows[j] = b_start + min(places.col(j), w.extent[kCol] - 1) * b.strides[kCol];
      Writer<Element, kRows, kCols, Places, kIsPlain> writer(params, w, is_last_part, places);
      if (dealt == 0) await();
      if (index - lane_index() >= deal.count) break;

      const auto each_matrix = [&](auto a_has_pairs, auto b_has_pairs) {
#pragma unroll 1
        for (int skipped = 0; skipped < w.extent[kBatch]; skipped += deal.batch_step.value()) {
          const int matrix = places.matrix + skipped, read = min(matrix, w.extent[kBatch] - 1);
          Accum accum[kRows][kCols] = {};
          const auto add_products = [&](auto length, int k) {
            Accum of_a[kRows][length], of_b[kCols][length];
            read_rows<a_has_pairs>(of_a, a_rows, a, read, k);
            read_rows<b_has_pairs>(of_b, b_rows, b, read, k);
#pragma unroll
            for (int n = 0; n < length * kRows * kCols; ++n) {
              const int along = n / (kRows * kCols), i = n / kCols % kRows, j = n % kCols;
              accum[i][j] += of_a[i][along] * of_b[j][along];
            }
          };
          const int last = w.extent[kDepth] - 1;
          int k = 2 * part;
#pragma unroll 1
          for (; k < last; k += 2 * lanes) add_products(std::integral_constant<int, 2>{}, k);
          if (!a_has_pairs && !b_has_pairs && k == last)
            add_products(std::integral_constant<int, 1>{}, k);
          direct::add_across_lanes(reinterpret_cast<Accum(&)[kRows * kCols]>(accum), 1, lanes);
          if (matrix == read && index < deal.count && part == 0) writer.write(accum, matrix);
        }
      };
      if constexpr (kIsPlain) {
        with_constant(params.reads[0] == Read::kPairs, [&](auto a_has_pairs) {
          with_constant(params.reads[1] == Read::kPairs,
                        [&](auto b_has_pairs) { each_matrix(a_has_pairs, b_has_pairs); });
        });
      } else {
        each_matrix(std::false_type{}, std::false_type{});
      }
    }
  }

 private:
  template <bool kHasPairs, int kCount, int kLength>
  static JAXGEMM_DEVICE void read_rows(Accum (&values)[kCount][kLength], const int (&rows)[kCount],
                                       const Box& box, int matrix, int k) {
    const int stride = kHasPairs ? sizeof(Element) : box.strides[kDepth];
    const int offset = matrix * box.strides[kBatch] + k * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kHasPairs && kLength == 2) {
        shared_pair<Element>(rows[i] + offset, values[i]);
      } else {
#pragma unroll
        for (int j = 0; j < kLength; ++j)
          values[i][j] = Accum(shared<Element>(rows[i] + offset + j * stride));
      }
    }
  }

  struct Places {
    static constexpr bool kHasPairs = false;

    const Deal& deal;
    const Window& w;
    int matrix, down, across;

    JAXGEMM_DEVICE int row(int i) const { return down + i * deal.down.value(); }
    JAXGEMM_DEVICE int col(int j) const { return across + j * deal.across.value(); }

    JAXGEMM_DEVICE void find(const Box& box, int (&rows)[kRows], int (&cols)[kCols]) const {
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        rows[i] = row(i) < w.extent[kRow] ? row(i) * box.strides[kRow] : kOutside;
#pragma unroll
      for (int j = 0; j < kCols; ++j)
        cols[j] = col(j) < w.extent[kCol] ? col(j) * box.strides[kCol] : kOutside;
    }
  };

  static JAXGEMM_DEVICE Places place(const Deal& deal, const Window& w, int index) {
    if (deal.batch_is_minor) {
      const auto [tile, matrix] = deal.batch_step.divide(index);
      const auto [down, across] = deal.across.divide(tile);
      return {deal, w, matrix, down, across};
    }
    const auto [band, across] = deal.across.divide(index);
    const auto [matrix, down] = deal.down.divide(band);
    return {deal, w, matrix, down, across};
  }
};

}  // namespace jaxgemm::small
