#include "unsorted/params.h"

#include <algorithm>

#include "formats/blocks.h"

namespace jaxgemm::unsorted {
namespace {

// Two blocks should fit on an SM with their rings, so a tile's sums and scales get about this much.
constexpr int kTileBytes = 40 * 1024;
// The second product may start so many steps before the first ends, which is just before the last
// loads. Its own first loads then keep memory busy.
constexpr int kLateSteps = kRingSlots + 2;
constexpr int kBf16PerUnit = kUnitBytes / 2;

template <class T>
void set_pair(const T* (&pair)[2], const Matrix& first, const Matrix& second) {
  pair[0] = static_cast<const T*>(first.data);
  pair[1] = static_cast<const T*>(second.data);
}

int row_bytes(const Matrix& m) { return m ? m.cols * bit_width(m.dtype) / 8 : 0; }

// The rows that the tiles' first halves share among them.
int half_rows(const Params& p) { return p.is_last ? ceil_div(p.rows, 2) : p.rows; }

// The store needs a thread for each row of a tile.
int most_height(const Params& p) { return kMaxThreads / (2 * p.choices.value()); }

// The height that gives each SM the same number of tiles, as nearly as may be.
int balanced_height(const Params& p, int most, int sm_count) {
  const int rows = half_rows(p), groups = p.groups.value();
  const int waves = ceil_div(ceil_div(rows, most) * groups, sm_count);
  return ceil_div(rows, waves * sm_count / groups);
}

// Shapes the tiles of along_rows.cuh, and returns the threads that it needs.
int spread_along_rows(Params& p, const Projection& w, int sm_count) {
  const int length = kUnitBytes * 8 / bit_width(w.values.dtype), choices = p.choices.value();
  p.lanes = Divisor(round_up(p.depth, kScaleBlock) / length);
  p.parts = p.lanes.value() / kQuad;
  const int scale_bytes = row_bytes(w.scales) / w.block_rows + row_bytes(w.zero_points);
  const int bytes = 2 * choices * (p.parts * int{sizeof(float)} + scale_bytes);
  const int height =
      balanced_height(p, std::clamp(kTileBytes / bytes, 1, most_height(p)), sm_count);
  const int set = choices * p.lanes.value();
  p.height = Divisor(height);
  p.pitch = 2 * height * choices | 2;  // Neighbouring quads then store to different banks.
  p.steps = ceil_div(height, std::max(kMaxThreads / set, 1));
  p.slices = ceil_div(height, p.steps);
  // In the first product, the gap is that between two arrays.
  p.gap = p.is_last ? int64_t{height} * row_bytes(w.values)
                    : int64_t(uintptr_t(p.values[1]) - uintptr_t(p.values[0]));
  p.stride = int64_t{p.slices} * row_bytes(w.values);
  const int places = set * p.slices;
  return ceil_div(places, ceil_div(places, kMaxThreads));
}

// Does the same for across_rows.cuh.
int spread_across_rows(Params& p, const Projection& w, int sm_count) {
  // A half should be whole sectors of 32 bytes wide, even if that leaves half of the SMs idle.
  const int sector = 2 * kBf16PerUnit, choices = p.choices.value();
  const bool is_enough = 3 * ceil_div(half_rows(p), sector) * p.groups.value() >= sm_count;
  const int multiple = is_enough && sector <= most_height(p) ? sector : kBf16PerUnit;
  const int most = most_height(p) / multiple * multiple;
  const int height = round_up(balanced_height(p, most, sm_count), multiple);
  p.height = Divisor(height);
  p.pitch = 2 * height * choices;
  p.lanes = Divisor(2 * height / kBf16PerUnit);
  const int set = choices * p.lanes.value();
  p.parts = p.slices = std::min(kMaxThreads / set, p.depth / 2);
  p.steps = ceil_div(p.depth / 2, p.slices);
  p.gap = row_bytes(w.values.transposed());
  p.stride = 2 * p.slices * p.gap;
  return set * p.slices;
}

Table table_of(const Matrix& first, const Matrix& second, const Params& p, int& shared_bytes) {
  if (!first) return {};
  // A half may start anywhere in a block of rows, and its first scale anywhere in a unit.
  const int rows = ceil_div(p.height.value() - 1, 1 << p.row_shift) + 1, bytes = row_bytes(first);
  const Divisor units(ceil_div(rows * bytes + kUnitBytes - 1, kUnitBytes));
  Table table{{}, first.total_rows() * bytes, bytes, shared_bytes, units};
  set_pair(table.data, first, second);
  shared_bytes += 2 * p.choices.value() * units.value() * kUnitBytes;
  return table;
}

Product product_of(const Layer& layer, bool is_last, int sm_count) {
  const Projection &first = is_last ? layer.down : layer.gate, &w = is_last ? layer.down : layer.up;
  const int tokens = layer.experts.rows, k = layer.experts.cols;
  Params p{};
  p.experts = static_cast<const int32_t*>(layer.experts.data);
  p.input = static_cast<const uint16_t*>((is_last ? layer.hidden : layer.x).data);
  p.out = static_cast<uint16_t*>((is_last ? layer.out : layer.hidden).data);
  set_pair(p.values, first.values, w.values);
  set_pair(p.biases, first.biases, w.biases);
  set_pair(p.factors, first.factors, w.factors);
  p.groups = Divisor(is_last ? tokens : tokens * k);
  p.choices = Divisor(is_last ? k : 1);
  p.sharing = Divisor(is_last ? 1 : k);
  p.count = w.values.inner;
  p.rows = w.values.rows;
  p.depth = w.values.cols;
  p.is_last = is_last;
  p.quantizes = layer.quantizes;
  p.row_shift = __builtin_ctz(w.block_rows);
  p.col_shift = __builtin_ctz(w.block_cols);
  p.scale_type = w.scales.dtype;
  p.scale_bytes = bit_width(w.scales.dtype) / 8;
  p.scale_rows = w.scales.rows;
  p.factor_rows = w.factors.rows;
  p.score_type = layer.scores.dtype;
  p.scores = layer.scores.data;
  p.gating = layer.gating;

  const bool is_along = w.values.row_major();
  const int spread = (is_along ? spread_along_rows : spread_across_rows)(p, w, sm_count);
  const int height = p.height.value(), choices = p.choices.value();
  const int threads = round_up(std::max(spread, 2 * height * choices), kWarpSize);
  p.second_half = is_last ? height : 0;
  p.trigger = is_last ? -1 : std::max(p.steps - kLateSteps, 0);

  int bytes = threads * kRingSlots * 2 * kUnitBytes;
  p.scales = table_of(first.scales, w.scales, p, bytes);
  p.zero_points = table_of(first.zero_points, w.zero_points, p, bytes);
  p.inputs_offset = bytes;
  bytes += is_along ? 0 : choices * p.depth * 2;
  p.sums_offset = bytes;
  bytes += p.parts * p.pitch * sizeof(float);
  return {p, ceil_div(half_rows(p), height) * p.groups.value(), threads, bytes};
}

}  // namespace

// If the first product has two blocks on each SM, some SMs are free for two of the second's before
// others are for any. So the second is then cut for two on each as well.
std::array<Product, 2> products_of(const Layer& layer, int sm_count) {
  const Product first = product_of(layer, /*is_last=*/false, sm_count);
  const int places = first.blocks > sm_count ? 2 * sm_count : sm_count;
  return {first, product_of(layer, /*is_last=*/true, places)};
}

}  // namespace jaxgemm::unsorted
