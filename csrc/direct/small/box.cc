#include "direct/small/box.h"

#include <algorithm>

namespace jaxgemm::small {

std::array<Axis, kAxes> axes_by_stride(const Tensor& tensor) {
  std::array<Axis, kAxes> axes{kBatch, kRow, kCol, kDepth};
  const auto key = [&](Axis axis) { return std::pair(uint64_t(tensor.strides[axis] - 1), axis); };
  std::sort(axes.begin(), axes.end(), [&](Axis x, Axis y) { return key(x) < key(y); });
  return axes;
}

Box::Box(const Tensor& tensor, Extents extents, Extents sizes, Padding padding)
    : data(static_cast<char*>(tensor.data)), dtype(tensor.dtype) {
  const int element = tensor.element_bytes();
  if (tensor.own_depth) extents[kDepth] = sizes[kDepth] = tensor.own_depth;
  other_stride = tensor.other_stride * element;
  is_constant = other_stride == 0;
  is_aligned = other_stride % kChunkBytes == 0;

  int counts[] = {element, 1, 1}, level_count = 1;
  levels[0] = {{}, element, 1, 1};
  int span = element;  // The axes so far reach over this many bytes of shared memory.
  bool is_whole = true;
  for (const Axis axis : axes_by_stride(tensor)) {
    const int64_t stride = global_strides[axis] = tensor.strides[axis] * element;
    if (stride != 0 && extents[axis] < sizes[axis]) {
      is_constant = false;
      is_aligned &= stride * extents[axis] % kChunkBytes == 0;
    }
    if (stride == 0 || extents[axis] == 1) continue;

    int top = level_count - 1;
    const int packed = counts[top] * levels[top].shared_stride;
    const bool follows = is_whole && stride == counts[top] * levels[top].global_stride;
    const auto pads = [&](int pitch) {
      return pitch % 64 == 0 && pitch >= 4 * padding.bytes && padding.bytes > 0 &&
             (axis != kBatch || padding.between_matrices);
    };
    if (follows && !pads(packed)) {
      strides[axis] = packed;
    } else {
      // Two runs must not share a chunk. Whether they start one is known only after the last axis,
      // so this looks at all the strides that can move a run's start.
      bool leaves_gap = other_stride % kChunkBytes != 0 || stride % kChunkBytes != 0 || !is_aligned;
      for (const int64_t other : tensor.strides) {
        leaves_gap |= other * element > stride && other * element % kChunkBytes != 0;
      }
      int pitch = span + (leaves_gap ? kChunkBytes - 1 : 0);
      pitch += (stride - pitch) & (kChunkBytes - 1);
      strides[axis] = pitch + (pads(pitch) ? padding.bytes : 0);
      is_aligned &= stride % kChunkBytes == 0;
      top = level_count++;
      levels[top].shared_stride = strides[axis];
      levels[top].global_stride = stride;
    }
    is_whole = extents[axis] == sizes[axis];
    levels[top].constant = is_whole ? counts[top] * extents[axis] : 0;
    levels[top].weights[axis] = is_whole ? 0 : counts[top];
    counts[top] *= extents[axis];
    span += (extents[axis] - 1) * strides[axis];
  }
  const int slack = is_aligned ? 0 : kChunkBytes - element;
  bytes = round_up(span + slack, kChunkBytes);
  chunks_per_run = ShortDivisor(ceil_div(counts[0] + slack, kChunkBytes));
  runs_per_plane = ShortDivisor(counts[1]);
  const bool has_columns = level_count == 2 && levels[1].global_stride % kChunkBytes == 0 &&
                           chunks_per_run.value() <= kLeastThreads;
  walk = level_count == 1 ? Walk::kOneRun : has_columns ? Walk::kColumns : Walk::kGeneral;
}

}  // namespace jaxgemm::small
