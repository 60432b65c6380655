// The float64 kernel's ring of shared-memory stages, and the copies that fill it.
//
// A stage holds one k-tile as squares of 16 rows by 16 of K: first A's, and then B's. A square
// keeps its operand's layout, so each of its 128-byte lines is contiguous in global memory too.
#pragma once

#include <cutlass/arch/barrier.h>

#include "sm80/launch.cuh"

namespace jaxgemm::float64 {

constexpr int kSide = 16;  // This is a square's side, and the depth of a k-tile.
constexpr int kLineBytes = kSide * sizeof(double), kSquareBytes = kSide * kLineBytes;
constexpr int kProducerThreads = 4 * kWarpSize;

// Returns where an element lies in its square. Half a warp reads four elements from each of four
// lines, so those lines hold their quarters in different orders, which avoids bank conflicts.
JAXGEMM_DEVICE uint32_t offset_in_square(int line, int along) {
  return line * kLineBytes + (along ^ line % 4 * 4) * sizeof(double);
}

// One thread's position in the ring. The barriers follow the last stage.
template <int kStages, int kStageBytes>
class Ring {
  using Barrier = cutlass::arch::ClusterBarrier;

 public:
  static constexpr int kBytes = kStages * (kStageBytes + 2 * sizeof(Barrier));

  static JAXGEMM_DEVICE void init(int consumer_warps) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      barriers()[stage].init(kProducerThreads);
      barriers()[kStages + stage].init(consumer_warps * kWarpSize);
    }
  }

  // These two return the stage's address in shared memory.
  JAXGEMM_DEVICE uint32_t await_empty() const {
    barriers()[kStages + stage_].wait(phase_ ^ 1);
    return address();
  }

  JAXGEMM_DEVICE uint32_t await_full() const {
    barriers()[stage_].wait(phase_);
    return address();
  }

  // The stage is full once every producer thread has called this, and its copies have landed.
  JAXGEMM_DEVICE void commit() {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(barriers() + stage_));
    advance();
  }

  // Every lane arrives, since racecheck does not let one lane vouch for the others' reads.
  JAXGEMM_DEVICE void release() {
    barriers()[kStages + stage_].arrive();
    advance();
  }

  JAXGEMM_DEVICE void skip(int k_tiles) {
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) await_full(), release();
  }

 private:
  static JAXGEMM_DEVICE Barrier* barriers() {
    return reinterpret_cast<Barrier*>(sm80::shared_memory() + kStages * kStageBytes);
  }

  JAXGEMM_DEVICE uint32_t address() const {
    return __cvta_generic_to_shared(sm80::shared_memory()) + stage_ * kStageBytes;
  }

  JAXGEMM_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  int stage_ = 0;
  uint32_t phase_ = 0;
};

// How the producer copies an operand.
struct Copying {
  bool is_aligned;     // Whether its contiguous rows can be copied 16 bytes at a time.
  uint64_t l2_policy;  // This says how soon L2 should evict it.
};

// One producer thread's share of an operand's tile. Each copy moves `kWidth` elements.
//
// Elements past the end of K become zeros. Rows past the edge are left stale, since they reach
// nothing that is stored.
template <int kSquares, int kWidth>
class Copier {
  static constexpr int kLanes = kSide / kWidth, kLines = kProducerThreads / kLanes;

 public:
  JAXGEMM_DEVICE Copier(const Matrix& m, const Copying& copying, const Tile& tile, int first_row,
                        int row_end)
      : m_(m), l2_policy_(copying.l2_policy) {
    const int row = first_row + (is_k_major() ? own_line() : own_place_in_line());
    const int k = tile.k_range.begin + (is_k_major() ? own_place_in_line() : own_line());
    source_ = m.at<const double>(tile.batch, row, k);
    rows_left_ = row_end - row;
    depth_left_ = tile.k_range.end - k;
  }

  JAXGEMM_DEVICE void copy_k_tile(uint32_t target) {
    target += offset_in_square(own_line(), own_place_in_line());
#pragma unroll
    for (int line = 0; line < kSide; line += kLines) {
      const int row = is_k_major() ? line : 0, k = line - row;
      const double* source = source_ + row * m_.row_stride + k * m_.col_stride;
      const int bytes = k < depth_left_ ? kWidth * sizeof(double) : 0;
#pragma unroll
      for (int square = 0; square < kSquares; ++square, source += kSide * m_.row_stride) {
        if (square * kSide < rows_left_ - row) {
          copy(target + square * kSquareBytes + line * kLineBytes, source, bytes);
        }
      }
    }
    source_ += kSide * m_.col_stride;
    depth_left_ -= kSide;
  }

 private:
  static JAXGEMM_DEVICE int own_line() { return threadIdx.x / kLanes; }
  static JAXGEMM_DEVICE int own_place_in_line() { return threadIdx.x % kLanes * kWidth; }
  JAXGEMM_DEVICE bool is_k_major() const { return m_.col_stride == 1; }

  // With `bytes` of zero, this reads nothing and writes zeros. Only 16 bytes can bypass L1.
  JAXGEMM_DEVICE void copy(uint32_t target, const double* source, int bytes) const {
    if constexpr (kWidth == 2) {
      asm volatile(
          "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
          "l"(source), "r"(bytes), "l"(l2_policy_));
    } else {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(target),
                   "l"(source), "r"(bytes));
    }
  }

  const Matrix& m_;
  const uint64_t l2_policy_;
  const double* source_;
  int rows_left_, depth_left_;
};

}  // namespace jaxgemm::float64
