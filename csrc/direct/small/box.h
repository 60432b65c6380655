// A block works on a window of the product: a few batch elements, and of each a range of rows,
// columns and depth. A box is the part of one tensor that a window needs, in shared memory.
//
// A box keeps the tensor's own order of axes, and each of its elements has the same address modulo
// 16 as in global memory. So whatever the alignment, it is copied in the 16-byte chunks that cover
// its contiguous runs. A dense batch of whole matrices is a single run.
#pragma once

#include <array>

#include "common/matrix.h"

namespace jaxgemm::small {

constexpr int kChunkBytes = 16;
constexpr int kLeastThreads = 64, kMostThreads = 256;

enum Axis { kBatch, kRow, kCol, kDepth, kAxes };

using Extents = std::array<int, kAxes>;

// Does what Divisor does in half the instructions, if the two numbers' product is below 2^32.
class ShortDivisor {
 public:
  ShortDivisor() = default;

  explicit ShortDivisor(int value) : value_(value), multiplier_(UINT32_MAX / value) {}

  JAXGEMM_HOST_DEVICE int value() const { return value_; }

#ifdef __CUDACC__
  JAXGEMM_DEVICE Divisor::Result divide(int n) const {
    const int quotient = __umulhi(n + 1, multiplier_);
    return {quotient, n - quotient * value_};
  }
#endif

 private:
  int value_ = 1;
  uint32_t multiplier_ = UINT32_MAX;
};

struct Window {
  bool spans_matrices;  // Whether only the first origin can be other than 0, which is quicker.
  int other;            // This indexes the batch level that windows do not span.
  int origin[kAxes], extent[kAxes];
};

// A tensor along the axes of a window. Strides count elements, and are 0 along an axis it lacks.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t other_stride = 0;
  std::array<int64_t, kAxes> strides{};
  int own_depth = 0;  // Unless this is 0, every box is this long along K, as those of scales are.

  int element_bytes() const { return bit_width(dtype) / 8; }
};

// One or more axes that a copy walks as one. All but the slowest of them are whole in every window.
struct Level {
  int weights[kAxes] = {}, constant = 1;
  int shared_stride = 0;
  int64_t global_stride = 0;

  JAXGEMM_HOST_DEVICE int count(const Window& w) const {
    int total = constant + weights[kBatch] * w.extent[kBatch];
    if (w.spans_matrices) return total;
    for (int axis = kRow; axis < kAxes; ++axis) total += weights[axis] * w.extent[axis];
    return total;
  }
};

// A stride that is a multiple of 64 bytes would put the lanes of a warp in few banks. It grows by
// `bytes`, which is what the lanes that share an index read together.
struct Padding {
  int bytes = 0;
  bool between_matrices = false;
};

// How threads share out a box's chunks. With kColumns, all runs are aligned alike, and each thread
// takes the same chunk of several. That saves it nearly all arithmetic.
enum class Walk : uint8_t { kOneRun, kColumns, kGeneral };

// Strides and offsets count bytes.
struct Box {
  char* data = nullptr;
  int64_t other_stride = 0, global_strides[kAxes] = {};
  int strides[kAxes] = {};
  int offset = 0, bytes = 0;  // These give its place in shared memory.
  Walk walk = Walk::kOneRun;
  Level levels[3];  // The first counts the bytes of a run, and the others count runs.
  ShortDivisor chunks_per_run, runs_per_plane;
  DType dtype = DType::kF32;
  bool is_aligned = true;   // Whether every run of every window starts a chunk.
  bool is_constant = true;  // Whether all windows have the same box.

  Box() = default;

  // The box of a window of `extents`, in a product of `sizes`. If no axis of it is contiguous, at
  // most two may be longer than 1.
  Box(const Tensor& tensor, Extents extents, Extents sizes, Padding padding);

  JAXGEMM_HOST_DEVICE char* first(const Window& w) const {
    uint64_t total = uint32_t(w.origin[kBatch]) * uint64_t(global_strides[kBatch]);
    if (w.spans_matrices) return data + total;
    total += uint32_t(w.other) * uint64_t(other_stride);
    for (int axis = kRow; axis < kAxes; ++axis) {
      total += uint32_t(w.origin[axis]) * uint64_t(global_strides[axis]);
    }
    return data + total;
  }
};

// The axes from the shortest stride to the longest. Those that the tensor lacks come last.
std::array<Axis, kAxes> axes_by_stride(const Tensor& tensor);

}  // namespace jaxgemm::small
