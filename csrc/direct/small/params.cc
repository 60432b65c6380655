#include "direct/small/params.h"

#include <utility>

#include "common/warp.h"
#include "direct/operands.h"
#include "direct/small/layout.h"

namespace jaxgemm::small {
namespace {

constexpr int kReservedSharedBytes = 1024;  // CUDA keeps this much for each block.
constexpr int kLeastSharedBytes = 8192;  // One encoded row and every term always fit in this many.
constexpr int kMostBlocksPerSm = 16;
// A block alone on its SM would overlap nothing, so a schedule that names one gets this many.
constexpr int kUsualBlocksPerSm = 8;
constexpr int kLongestEncodedRow = 512;  // Windows do not cut an encoded operand along K.

// Whether the transposed product fills its tiles better.
bool prefers_transpose(const Product& x, Tile tile) {
  const auto tiles = [&](int64_t rows, int64_t cols) {
    return ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols);
  };
  const int m = x.sizes[kRow], n = x.sizes[kCol];
  if (tiles(n, m) != tiles(m, n)) return tiles(n, m) < tiles(m, n);
  return x.out.strides[kCol] > x.out.strides[kRow] && x.out.strides[kRow] != 0;
}

int64_t count_windows(const Product& x, const Extents& extents) {
  int64_t count = x.other_size;
  for (const Axis axis : {kBatch, kRow, kCol}) count *= ceil_div(x.sizes[axis], extents[axis]);
  return count;
}

WindowGrid make_grid(const Product& x, const Extents& extents) {
  WindowGrid grid;
  std::copy(x.sizes.begin(), x.sizes.end(), grid.sizes);
  std::copy(extents.begin(), extents.end(), grid.extents);
  const int64_t count = count_windows(x, extents);
  require(count <= INT32_MAX / 2, "the product has ", count, " windows: split the batch");
  grid.count = count;
  // Here the other batch level takes the place of K, which the result lacks.
  Tensor out = x.out;
  out.strides[kDepth] = out.other_stride;
  WindowGrid::Digit* digit = grid.digits;
  for (const Axis axis : axes_by_stride(out)) {
    digit->count = Divisor(axis == kDepth ? x.other_size : ceil_div(x.sizes[axis], extents[axis]));
    (axis == kDepth ? digit->other : digit->steps[axis]) = axis == kDepth ? 1 : extents[axis];
    ++digit;
  }
  return grid;
}

Deal make_deal(const Product& x, const Extents& extents, Tile tile, int splits, int threads) {
  Deal deal{};
  int matrices = extents[kBatch], lengths[2];
  // The epilogue takes each factor to vary along one axis of a tile at most.
  const auto is_shared = [](const Tensor& x) { return x.strides[kBatch] == 0; };
  const bool may_fold =
      tile.on_tensor_cores &&
      std::all_of(x.inputs + x.terms.first,
                  x.inputs + std::max(x.terms.end_of_factors, x.terms.beta + 1), is_shared);
  for (const int side : {0, 1}) {
    const Axis axis = side ? kCol : kRow;
    deal.folds[side] =
        may_fold && matrices > 1 && extents[axis] == x.sizes[axis] && is_shared(x.inputs[1 - side]);
    deal.rows_per_matrix[side] = ShortDivisor(extents[axis]);
    lengths[side] = extents[axis] * (deal.folds[side] ? std::exchange(matrices, 1) : 1);
  }
  deal.down = ShortDivisor(ceil_div(lengths[0], tile.rows));
  deal.across = ShortDivisor(ceil_div(lengths[1], tile.cols));
  deal.lanes_shift = __builtin_ctz(splits);
  deal.batch_is_minor = !tile.on_tensor_cores && x.contiguous_batch_element();

  const int tiles = deal.down.value() * deal.across.value() * splits;
  const int workers = tile.on_tensor_cores ? threads / kWarpSize : threads;
  // A worker's time is that of its tiles, and of its addresses, which take about as long as a tile.
  const auto time = [&](int step) {
    return ceil_div(tiles * step, workers) * (ceil_div(matrices, step) + 1);
  };
  int best = deal.batch_is_minor ? std::min(matrices, kWarpSize) : 1;
  for (int turns = 1; turns <= 8; ++turns) {
    int step = std::clamp(turns * workers / tiles, 1, matrices);
    if (deal.batch_is_minor && step < matrices) step -= step % kWarpSize;
    if (step > 0 && time(step) < time(best)) best = step;
  }
  deal.batch_step = ShortDivisor(best);
  deal.count = tiles * best;
  return deal;
}

// Whether the box consists of aligned runs of `length` elements along that axis.
bool has_runs(const Box& box, Axis along, int length, const Product& x, const Extents& extents) {
  const int element = bit_width(box.dtype) / 8;
  int64_t starts = box.other_stride;
  for (const Axis axis : {kBatch, kRow, kCol, kDepth}) {
    if (axis != along) starts |= box.global_strides[axis];
  }
  return box.strides[along] == element && starts % (length * element) == 0 &&
         (x.sizes[along] | extents[along]) % length == 0;
}

// Shortens the windows along the batch, so that the last wave of blocks is a full one.
Extents evened(const Product& x, Extents extents, int blocks_in_wave) {
  const bool is_contiguous = x.contiguous_batch_element();
  if (is_contiguous && extents[kBatch] <= 64) return extents;
  const int64_t windows = count_windows(x, extents);
  const int64_t across_batch = windows / ceil_div(x.sizes[kBatch], extents[kBatch]);
  const int matrices = ceil_div(x.sizes[kBatch], round_up(windows, blocks_in_wave) / across_batch);
  // Eight matrices of any size end on a whole chunk.
  const int granule = is_contiguous ? 32 : matrices > 64 ? 8 : 1;
  extents[kBatch] = std::min(round_up(matrices, granule), extents[kBatch]);
  return extents;
}

// Leaves out the warps that would not make a window's tiles end any sooner.
int count_warps(const Extents& extents, Tile tile, int blocks_per_sm) {
  constexpr int kLeast = kLeastThreads / kWarpSize, kMost = kMostThreads / kWarpSize;
  const int most = std::clamp(tile.warps_per_sm / blocks_per_sm, kLeast, kMost);
  const int tiles =
      extents[kBatch] * ceil_div(extents[kRow], tile.rows) * ceil_div(extents[kCol], tile.cols);
  return tile.on_tensor_cores && tiles > most ? ceil_div(tiles, ceil_div(tiles, most)) : most;
}

void describe_operands(Params& params, const Product& x, const Extents& extents, Tile tile) {
  for (const int side : {0, 1}) {
    const Box& box = params.operands[side];
    const auto has = [&](Axis along, int length) {
      return has_runs(box, along, length, x, extents);
    };
    const bool has_matrices = tile.on_tensor_cores;
    params.encodings[side] = x.encodings[side];
    params.reads[side] = x.encodings[side] || (has_matrices && has(kDepth, 8)) ? Read::kAlongDepth
                         : has_matrices && has(side ? kCol : kRow, 8) ? Read::kAlongRows
                         : has(kDepth, 2) ? Read::kPairs
                                          : Read::kElements;
  }
  params.pieces_per_row = ShortDivisor(ceil_div(x.sizes[kDepth], Encoding::kPiece));
}

}  // namespace

Plan::Plan(const GemmProblem& p, const Schedule& schedule, Tile tile) {
  Product x(p);
  if (prefers_transpose(x, tile)) x.transpose();
  const int blocks_per_sm =
      schedule.blocks_per_sm == 1 ? kUsualBlocksPerSm : schedule.blocks_per_sm;
  const int per_sm = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int budget =
      std::max(per_sm / blocks_per_sm / 128 * 128 - kReservedSharedBytes, kLeastSharedBytes);
  const int blocks_in_wave = blocks_per_sm * sm_count();

  const Layout layout(x, tile);
  const Extents largest = layout.largest_window(budget);
  Extents extents = evened(x, largest, blocks_in_wave);
  // Fewer matrices can take more room, if they no longer merge into one run.
  if (layout.place(extents, params) > budget) extents = largest;
  shared_bytes = layout.place(extents, params);
  threads = count_warps(extents, tile, blocks_per_sm) * kWarpSize;
  params.grid = make_grid(x, extents);
  params.deal = make_deal(x, extents, tile, schedule.splits, threads);
  describe_operands(params, x, extents, tile);
  params.input_count = x.input_count;
  params.terms = x.terms;
  params.activation = p.fusion.activation;
  params.fuses = x.input_count > x.terms.first || params.activation != Activation::kNone;
  params.writes_pairs = !params.deal.folds[1] && has_runs(params.out, kCol, 2, x, extents) &&
                        has_runs(params.sums, kCol, 2, x, extents);

  // The GPU balances its SMs best with a block for each window, but each block loads a shared box.
  const auto is_worth_keeping = [&](const Box& box) {
    return box.is_constant && box.bytes > budget / 4;
  };
  const bool keeps = std::any_of(params.inputs, params.inputs + 2, is_worth_keeping);
  blocks = keeps ? std::min(params.grid.count, blocks_in_wave) : params.grid.count;

  const bool spans_matrices =
      x.other_size == 1 && std::equal(&extents[kRow], extents.end(), &x.sizes[kRow]);
  const bool converts = x.decodes() || x.out.dtype != x.inputs[0].dtype;
  const bool folds = params.deal.folds[0] || params.deal.folds[1];
  is_plain = spans_matrices && !keeps && !folds && !converts && !params.fuses;
}

DType multiplied_type(const GemmProblem& p) { return p.a_scales ? DType::kBF16 : p.a.dtype; }

void check(const GemmProblem& p, const Schedule& s, Tile tile) {
  check_problem(p);
  const int most_splits = tile.on_tensor_cores ? 1 : kWarpSize;
  require(s.cluster_m == 1 && s.cluster_n == 1 && s.splits >= 1 && most_splits % s.splits == 0,
          "this kernel has no clusters, and splits K by a power of two up to ", most_splits,
          ", not ", s.splits);
  require(s.blocks_per_sm >= 1 && s.blocks_per_sm <= kMostBlocksPerSm, "an SM takes 1 to ",
          kMostBlocksPerSm, " of this kernel's blocks, not ", s.blocks_per_sm);
  require(s.band >= 1, "a band needs at least one row of tiles, not ", s.band);
  const auto fits = [&](const Matrix& values, const Matrix& scales) {
    if (!scales) return values.dtype == multiplied_type(p);
    const bool has_whole_bytes =
        is_fp8(values.dtype) || (values.dtype == DType::kE2M1 && values.cols % 2 == 0);
    return has_whole_bytes && direct::is_k_major(values) && values.cols <= kLongestEncodedRow &&
           multiplied_type(p) == DType::kBF16 && tile.on_tensor_cores;
  };
  require(
      fits(p.a, p.a_scales) && fits(p.b, p.b_scales) && p.b_scale_rows == 1 && !p.b_interleaved,
      "this kernel multiplies dense operands of one type. On the tensor cores, bf16 may also be "
      "plain FP8 or FP4 with scales for each row, in rows of whole bytes and at most ",
      kLongestEncodedRow, " elements. It cannot take ", p.a, " and ", p.b);
  require(!p.row_mask && p.groups.axis == Groups::Axis::kNone,
          "this kernel takes no row mask, and no groups");
}

}  // namespace jaxgemm::small
