// Copies a box between global and shared memory, with all the threads of a block.
#pragma once

#include "direct/small/box.h"
#include "direct/small/shared.cuh"

namespace jaxgemm::small {

extern __shared__ __align__(128) char shared_memory[];

// The address in shared memory of the box's first element.
JAXGEMM_DEVICE int start_of(const Box& box, const Window& w) {
  int start = __cvta_generic_to_shared(shared_memory) + box.offset;
  if (w.spans_matrices || !box.is_aligned)
    start += reinterpret_cast<uintptr_t>(box.first(w)) % kChunkBytes;
  asm volatile("" : "+r"(start));  // The compiler would otherwise work it out again in each loop.
  return start;
}

// Copies asynchronously. It reads nothing past a run, which may be the end of the buffer.
struct Loading {
  static JAXGEMM_DEVICE void whole(int target, const char* source) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source)
                 : "memory");
  }

  static JAXGEMM_DEVICE void part(int target, const char* source, int, int end) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(end)
                 : "memory");
  }
};

// The rest of a run's first and last chunks belongs to other blocks.
struct Storing {
  static JAXGEMM_DEVICE void whole(int source, char* target) {
    __builtin_assume(__isGlobal(target));
    *reinterpret_cast<uint4*>(target) = shared<uint4>(source);
  }

  static JAXGEMM_DEVICE void part(int source, char* target, int begin, int end) {
    __builtin_assume(__isGlobal(target));
#pragma unroll 1
    for (int byte = begin; byte < end; byte += 2) {
      *reinterpret_cast<uint16_t*>(target + byte) = shared<uint16_t>(source + byte);
    }
  }
};

// A box in one window. A `byte` counts from the start of a run, and is the first of a chunk.
template <class Direction>
class Copy {
 public:
  JAXGEMM_DEVICE Copy(const Box& box, const Window& w)
      : box_(box),
        w_(w),
        first_(box.first(w)),
        start_(start_of(box, w)),
        run_bytes_(box.levels[0].count(w)) {}

  JAXGEMM_DEVICE void run() const {
    if (__builtin_expect(box_.walk == Walk::kGeneral, false)) return chunk_by_chunk();
    box_.walk == Walk::kOneRun ? one_run() : by_columns();
  }

 private:
  static JAXGEMM_DEVICE int lead(int address) { return address & (kChunkBytes - 1); }

  JAXGEMM_DEVICE bool is_whole(int byte) const {
    return byte >= 0 && byte + kChunkBytes <= run_bytes_;
  }

  JAXGEMM_DEVICE void copy_part(int in_shared, char* in_global, int byte) const {
    Direction::part(in_shared, in_global, max(-byte, 0), min(run_bytes_ - byte, kChunkBytes));
  }

  // A warp takes several neighbouring pieces at a time, so that their addresses differ by
  // constants.
  JAXGEMM_DEVICE void one_run() const {
    constexpr int kPieces = 4, kPieceBytes = kWarpSize * kChunkBytes;
    const int head = lead(-start_), last_whole = run_bytes_ - kChunkBytes;
    const int own = (threadIdx.x / kWarpSize * kPieces * kWarpSize + lane_index()) * kChunkBytes;
#pragma unroll 1
    for (int byte = head + own; byte <= last_whole; byte += blockDim.x * kPieces * kChunkBytes) {
      char* const in_global = first_ + uint32_t(byte);
#pragma unroll
      for (int more = 0; more < kPieces * kPieceBytes; more += kPieceBytes) {
        if (byte <= last_whole - more) Direction::whole(start_ + byte + more, in_global + more);
      }
    }
    if (__builtin_expect(lead(start_ | run_bytes_) != 0, false) && threadIdx.x < 2) {
      const int byte = threadIdx.x ? run_bytes_ - lead(start_ + run_bytes_) : -lead(start_);
      const bool is_needed = threadIdx.x ? byte >= 0 && byte < run_bytes_ : byte < 0;
      if (is_needed) copy_part(start_ + byte, first_ + byte, byte);
    }
  }

  JAXGEMM_DEVICE void by_columns() const {
    const Level& runs = box_.levels[1];
    const int at_once = box_.chunks_per_run.divide(blockDim.x).quotient;
    const auto [run, chunk] = box_.chunks_per_run.divide(threadIdx.x);
    const int byte = chunk * kChunkBytes - lead(start_), shared_step = at_once * runs.shared_stride;
    if (run >= at_once) return;
    const uint64_t global_step = uint32_t(at_once) * uint64_t(runs.global_stride);
    const int end = start_ + byte + runs.count(w_) * runs.shared_stride;
    int in_shared = start_ + byte + run * runs.shared_stride;
    char* in_global = first_ + uint32_t(run) * uint64_t(runs.global_stride) + byte;
    const auto for_each = [&](auto visit) {
#pragma unroll 1
      for (; in_shared < end; in_shared += shared_step, in_global += global_step) visit();
    };
    if (__builtin_expect(is_whole(byte), true)) {
      for_each([&] { Direction::whole(in_shared, in_global); });
    } else if (byte < run_bytes_) {
      for_each([&] { copy_part(in_shared, in_global, byte); });
    }
  }

  JAXGEMM_DEVICE void chunk_by_chunk() const {
    const Level runs = box_.levels[1], planes = box_.levels[2];
    const ShortDivisor chunks_per_run = box_.chunks_per_run, runs_per_plane = box_.runs_per_plane;
    const int run_count = runs.count(w_);
    const int all_runs = (planes.count(w_) - 1) * runs_per_plane.value() + run_count;
#pragma unroll 1
    for (int index = threadIdx.x; index < all_runs * chunks_per_run.value(); index += blockDim.x) {
      const auto [rest, chunk] = chunks_per_run.divide(index);
      const auto [plane, run] = runs_per_plane.divide(rest);
      const int run_start = start_ + run * runs.shared_stride + plane * planes.shared_stride;
      const int byte = chunk * kChunkBytes - lead(run_start);
      char* const in_global = first_ + uint32_t(run) * uint64_t(runs.global_stride) +
                              uint32_t(plane) * uint64_t(planes.global_stride) + byte;
      if (run >= run_count) continue;
      if (is_whole(byte)) {
        Direction::whole(run_start + byte, in_global);
      } else if (byte < run_bytes_) {
        copy_part(run_start + byte, in_global, byte);
      }
    }
  }

  const Box& box_;
  const Window& w_;
  char* const first_;
  const int start_, run_bytes_;
};

}  // namespace jaxgemm::small
