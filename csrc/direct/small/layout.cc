#include "direct/small/layout.h"

#include <cmath>
#include <utility>

namespace jaxgemm::small {
namespace {

constexpr int kSectorBytes = 32;
// The handler leaves this much room between an axis and the largest int.
constexpr int kLongestExtent = 4096;

// The bytes of a tensor in one window, where each run counts `overhead` more.
double volume(const Tensor& x, const Extents& extents, const Extents& sizes, int overhead) {
  double total = x.element_bytes(), run = total;
  bool is_whole = true;
  for (const Axis axis : axes_by_stride(x)) {
    if (x.strides[axis] == 0) break;
    total *= axis == kDepth && x.own_depth ? x.own_depth : extents[axis];
    if (is_whole) run = total;
    is_whole &= extents[axis] == sizes[axis];
  }
  return total * (1 + overhead / run);
}

// The bf16 numbers that `codes` decode to. They exist only in shared memory, in whole pieces.
Tensor decoded(const Tensor& codes, Axis rows, const Extents& sizes) {
  Tensor x{nullptr, DType::kBF16};
  x.own_depth = round_up(sizes[kDepth], Encoding::kPiece);
  x.strides[kDepth] = 1;
  x.strides[rows] = x.own_depth;
  x.strides[kBatch] = codes.strides[kBatch] ? int64_t{x.own_depth} * sizes[rows] : 0;
  return x;
}

}  // namespace

int Layout::place(const Extents& extents, Params& params) const {
  int end = 0;
  const auto add = [&](const Tensor& tensor, bool pads = true) {
    Box box(tensor, extents, x_.sizes, pads ? padding(tensor, extents) : Padding{});
    box.offset = std::exchange(end, end + box.bytes);
    return box;
  };
  for (int i = 0; i < x_.input_count; ++i) {
    const bool is_codes = i < 2 && x_.encodings[i];
    params.inputs[i] = add(x_.inputs[i], !is_codes);
    if (is_codes) end += 2 * kChunkBytes;  // The decoder reads whole pieces.
  }
  for (const int side : {0, 1}) {
    params.operands[side] = x_.encodings[side]
                                ? add(decoded(x_.inputs[side], side ? kCol : kRow, x_.sizes))
                                : params.inputs[side];
  }
  params.sums = params.out = add(x_.out);
  if (extents[kDepth] < x_.sizes[kDepth] && is_half(x_.out.dtype)) {
    params.sums = add({nullptr, DType::kF32, x_.out.other_stride, x_.out.strides});
  }
  return end;
}

Extents Layout::largest_window(int budget) const {
  Extents extents = x_.sizes;
  for (int& extent : extents) extent = std::min(extent, kLongestExtent);
  const int most_matrices = can_span_batch() ? extents[kBatch] : 1;
  const int element = x_.contiguous_batch_element();
  const int granule = element ? kSectorBytes / element : 1;
  extents[kBatch] = std::min(granule, most_matrices);
  double size;
  while ((size = bytes(extents, budget)) > budget) extents = cut(extents, size, budget);
  const int least = extents[kBatch];
  if (least < std::min(granule, most_matrices) || least == most_matrices) return extents;

  // The size is close to linear in the number of matrices.
  Extents more = extents;
  int& matrices = more[kBatch] = std::min(2 * least, most_matrices);
  const double each = (bytes(more, budget) - size) / (matrices - least);
  matrices = std::min<double>(least + (budget - size) / std::max(each, 1.0) + 1, most_matrices);
  for (; matrices > least; matrices -= ceil_div(matrices, 16)) {
    if (matrices < x_.sizes[kBatch]) matrices -= matrices % granule;
    if (bytes(more, budget) <= budget) return more;
  }
  return extents;
}

Padding Layout::padding(const Tensor& tensor, const Extents& extents) const {
  const int element = tensor.element_bytes();
  if (tile_.on_tensor_cores) {
    const bool along_depth = tensor.strides[kDepth] == 1 || tensor.strides[kBatch] == 1;
    return {element == 2 || (element == 4 && along_depth) ? 16 : 32, false};
  }
  const int run = tensor.strides[kBatch] == 1 ? extents[kBatch] * element : 1;
  return {run >= 128 ? 0 : round_up(run, kChunkBytes), true};
}

// A box has three levels, of which the first must be contiguous.
bool Layout::can_span_batch() const {
  const auto fits = [](const Tensor& x) {
    const auto count = [&](int stride) {
      return std::count(x.strides.begin(), x.strides.end(), stride);
    };
    return count(1) > 0 || count(0) > 1;
  };
  return fits(x_.out) && std::all_of(x_.inputs, x_.inputs + x_.input_count, fits);
}

// A window that is far too large is only estimated, since its boxes could overflow an int.
double Layout::bytes(const Extents& extents, int budget) const {
  double least = volume(x_.out, extents, x_.sizes, 0);
  for (int i = 0; i < 2; ++i) least += volume(x_.inputs[i], extents, x_.sizes, 0);
  Params params;
  return least > 4 * budget ? least : place(extents, params);
}

// The bytes that all windows move. Each further part of K reads and writes the staged sums.
double Layout::traffic(const Extents& extents) const {
  double windows = 1;
  for (const Axis axis : {kRow, kCol, kDepth}) windows *= double(x_.sizes[axis]) / extents[axis];
  double each = 0;
  for (const Tensor* x : {&x_.out, x_.inputs, x_.inputs + 1}) {
    each += volume(*x, extents, x_.sizes, kSectorBytes) * (x == &x_.out ? 2 : 1);
  }
  return windows * each;
}

// Shortens the axis that frees the most shared memory for the traffic that it adds.
Extents Layout::cut(const Extents& extents, double size, int budget) const {
  const Extents granules{1, tile_.rows, tile_.cols, tile_.on_tensor_cores ? 16 : 4};
  const double before = traffic(extents);
  for (const bool keeps_tiles_whole : {true, false}) {
    Extents best = extents;
    double least = INFINITY;
    for (const Axis axis : {kRow, kCol, kDepth}) {
      const int granule = keeps_tiles_whole ? granules[axis] : 1;
      if (extents[axis] <= granule || (axis == kDepth && x_.decodes())) continue;
      const int64_t full = x_.sizes[axis], parts = ceil_div(full, extents[axis]);
      Extents next = extents;
      next[axis] = round_up(ceil_div(full, parts + ceil_div(parts, 3)), granule);
      next[axis] = std::min(next[axis], (extents[axis] - 1) / granule * granule);
      const double freed = size - bytes(next, budget);
      const double price = std::max(traffic(next) - before, 1.0) / std::max(freed, 1e-3);
      if (price < least) best = next, least = price;
    }
    if (best != extents) return best;
  }
  return {1, 1, 1, extents[kDepth]};
}

}  // namespace jaxgemm::small
