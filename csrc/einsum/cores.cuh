// What multiplies a job: a thread on the CUDA cores, or a warp on the tensor cores. Both fetch one
// element at a time from shared memory, at the sum of a row's offset and a step's.
#pragma once

#include "common/mma.cuh"
#include "einsum/copies.cuh"

namespace jaxgemm::einsum {

struct Job {
  int batch, row_group, col_group, slice;

  JAXGEMM_DEVICE Job(const Params& p, int number)
      : batch(p.batch.of(number)),
        row_group(p.row_group.of(number)),
        col_group(p.col_group.of(number)),
        slice(p.slice.of(number)) {}
};

// A thread's rows of A, or its columns of B, in one stage.
template <class Element, int kCount>
class Lines {
 public:
  JAXGEMM_DEVICE Lines(const Element* matrix, const uint32_t* entries, int step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      starts_[i] = __cvta_generic_to_shared(matrix + low(entries[i * step]));
      // Otherwise the compiler would scale the sum of both offsets again for each element.
      asm("" : "+r"(starts_[i]));
    }
  }

  template <class T = Element>
  JAXGEMM_DEVICE T at(int line, uint32_t offset) const {
    static_assert(sizeof(T) == sizeof(Element));
    const uint32_t address = starts_[line] + offset * uint32_t{sizeof(T)};
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
  }

 private:
  uint32_t starts_[kCount];
};

template <class E, int kRowCount, int kColCount>
struct ThreadCore {
  using Element = E;
  using Accum = std::conditional_t<sizeof(E) == 8, double, float>;
  static constexpr int kThreads = 1;

  Accum sums[kRowCount][kColCount] = {};

  static JAXGEMM_DEVICE int depth_at(int entry) { return entry; }

  // A thread's rows are interleaved with its neighbours', so that those read adjacent elements.
  JAXGEMM_DEVICE void multiply(const Params& p, const Job& job, const E* a, const E* b) {
    const Lines<E, kRowCount> rows(a, table(p, kRows) + job.row_group, p.row_group.radix);
    const Lines<E, kColCount> cols(b, table(p, kCols) + job.col_group, p.col_group.radix);
    const int depth = p.tables[kDepth].entries, slices = p.slice.radix;
    int k = job.slice;
    // With no branch between them, the loads of several steps are in flight together.
    const auto multiply_steps = [&](auto count) {
#pragma unroll
      for (int x = 0; x < count; ++x, k += slices) {
        const uint32_t step = table(p, kDepth)[k];
#pragma unroll
        for (int i = 0; i < kRowCount; ++i) {
#pragma unroll
          for (int j = 0; j < kColCount; ++j) {
            sums[i][j] += Accum(rows.at(i, low(step))) * Accum(cols.at(j, high(step)));
          }
        }
      }
    };
    constexpr int kMost = kRowCount < 8 ? 4 : 1;  // The largest core has no registers for more.
#pragma unroll 1
    while (k + (kMost - 1) * slices < depth) multiply_steps(std::integral_constant<int, kMost>{});
    if constexpr (kMost > 1) {
      if (k + slices < depth) multiply_steps(std::integral_constant<int, 2>{});
      if (k < depth) multiply_steps(std::integral_constant<int, 1>{});
    }
  }

  static constexpr int kOwnRows = kRowCount, kOwnCols = kColCount;

  static JAXGEMM_DEVICE int row(const Params& p, const Job& job, int i) {
    return job.row_group + i * p.row_group.radix;
  }

  static JAXGEMM_DEVICE int col(const Params& p, const Job& job, int j) {
    return job.col_group + j * p.col_group.radix;
  }
};

template <class E, int kRowCount, int kColCount>
struct WarpCore {
  using Element = E;
  using Accum = float;
  static constexpr int kThreads = kWarpSize;
  static constexpr int kOwnRows = kRowCount / 8, kOwnCols = kColCount / 4;
  // One mma takes this much of K, of which each of four lanes holds a quarter.
  static constexpr int kMmaDepth = 32 / sizeof(E), kOwnDepth = kMmaDepth / 4;

  float sums[kOwnRows][kOwnCols] = {};

  // The order of K inside an mma is free. Adjacent lanes take adjacent steps, which avoids most
  // bank conflicts, and a lane's own entries lie together, for one load.
  static JAXGEMM_DEVICE int depth_at(int entry) {
    return entry / kMmaDepth * kMmaDepth + entry % kMmaDepth / kOwnDepth + entry % kOwnDepth * 4;
  }

  static JAXGEMM_DEVICE int row(const Params&, const Job& job, int i) {
    return job.row_group * kRowCount + 8 * i + lane_index() / 4;
  }

  static JAXGEMM_DEVICE int col(const Params&, const Job& job, int j) {
    return job.col_group * kColCount + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
  }

  JAXGEMM_DEVICE void multiply(const Params& p, const Job& job, const E* a, const E* b) {
    const int first_col = job.col_group * kColCount + lane_index() / 4;
    const Lines<E, kRowCount / 8> rows(a, table(p, kRows) + row(p, job, 0), 8);
    const Lines<E, kColCount / 8> cols(b, table(p, kCols) + first_col, 8);
    const int depth = p.tables[kDepth].entries;
    int k = job.slice * kMmaDepth;
#pragma unroll 1
    for (; k + kMmaDepth <= depth; k += p.slice.radix * kMmaDepth) {
      multiply_step(p, rows, cols, k, kMmaDepth + 3);
    }
    if (k < depth) multiply_step(p, rows, cols, k, depth - k);
  }

 private:
  // Steps from `count` on are past the end of K, and count as zeros.
  JAXGEMM_DEVICE void multiply_step(const Params& p, const Lines<E, kRowCount / 8>& rows,
                                    const Lines<E, kColCount / 8>& cols, int k, int count) {
    const int quarter = lane_index() % 4;
    const auto steps = *reinterpret_cast<const Vector<uint32_t, kOwnDepth>*>(table(p, kDepth) + k +
                                                                             quarter * kOwnDepth);
    const auto word = [&](const auto& lines, int line, auto offset_of, int half) {
      using Bits = std::conditional_t<sizeof(E) == 2, uint16_t, uint32_t>;
      const auto bits = [&](int j) -> uint32_t {
        const bool is_inside = count > kMmaDepth || quarter + 4 * j < count;
        return is_inside ? lines.template at<Bits>(line, offset_of(steps.values[j])) : 0;
      };
      if constexpr (sizeof(E) == 2) {
        return __byte_perm(bits(2 * half), bits(2 * half + 1), 0x5410);
      } else {
        return rounded_to_tf32(bits(half));
      }
    };
    uint32_t b[kColCount / 8][2];
#pragma unroll
    for (int j = 0; j < kColCount / 8; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        b[j][half] = word(cols, j, [](uint32_t x) { return high(x); }, half);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
      uint32_t a[4];
#pragma unroll
      for (int x = 0; x < 4; ++x) {
        a[x] = word(rows, i + x % 2, [](uint32_t x) { return low(x); }, x / 2);
      }
#pragma unroll
      for (int j = 0; j < kColCount / 8; ++j) {
        mma_16x8<E>(&sums[i][2 * j], &sums[i + 1][2 * j], a, b[j]);
      }
    }
  }
};

// Writes a finished job to its slice of the result's tile, and starts the core's sums afresh.
template <class Core>
JAXGEMM_DEVICE void hand_in(const Params& p, const Job& job, Core& core) {
  using Accum = typename Core::Accum;
  Accum* matrix = buffer<Accum, kOut>(p, job.slice) + table(p, kBatchOfOut)[job.batch];
  uint32_t rows[Core::kOwnRows], cols[Core::kOwnCols];
#pragma unroll
  for (int i = 0; i < Core::kOwnRows; ++i) rows[i] = high(table(p, kRows)[Core::row(p, job, i)]);
#pragma unroll
  for (int j = 0; j < Core::kOwnCols; ++j) cols[j] = high(table(p, kCols)[Core::col(p, job, j)]);
#pragma unroll
  for (int i = 0; i < Core::kOwnRows; ++i) {
    Accum* row = matrix + rows[i];
    const bool has_row = Core::row(p, job, i) < p.tables[kRows].entries;
#pragma unroll
    for (int j = 0; j < Core::kOwnCols; ++j) {
      if (has_row && Core::col(p, job, j) < p.tables[kCols].entries) row[cols[j]] = core.sums[i][j];
      core.sums[i][j] = 0;
    }
  }
}

}  // namespace jaxgemm::einsum
