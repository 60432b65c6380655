#include "einsum/params.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "common/error.h"

namespace jaxgemm::einsum {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kStoreWidth = 4;
constexpr int64_t kMaxElements = int64_t{1} << 30;  // Offsets in global memory have 32 bits,
constexpr int kMaxTileElements = 1 << 16;           // and those in shared memory have 16.
constexpr int kMaxJobs = 1 << 15;

int64_t elements(const Matrix& m) { return m.total_rows() * m.cols; }

// Returns the array that lacks the axis, or kArrays for an axis of the batch.
int lacking(const Axis& axis) {
  return std::find(axis.strides, axis.strides + kArrays, 0) - axis.strides;
}

void check_axes(const Problem& p) {
  require(p.axes.size() <= kMaxAxes, "an einsum has at most ", kMaxAxes, " axes, not ",
          p.axes.size());
  for (const Axis& axis : p.axes) {
    require(axis.tile >= 1 && axis.tile <= std::min(axis.size, kMaxTileElements) &&
                (axis.strides[kOut] != 0 || axis.size % axis.tile == 0),
            "a tile of ", axis.tile, " does not suit an axis of ", axis.size);
    require(std::count(axis.strides, axis.strides + kArrays, 0) <= 1,
            "each axis of an einsum must be in two or three of its arrays");
  }
  for (int array = 0; array < kArrays; ++array) {
    // The array is dense if each stride is the product of the sizes inside it.
    std::vector<Axis> axes = p.axes;
    std::sort(axes.begin(), axes.end(),
              [&](const Axis& x, const Axis& y) { return x.strides[array] < y.strides[array]; });
    int64_t size = 1, run = 1;
    for (const Axis& axis : axes) {
      const int stride = axis.strides[array], shared_stride = axis.shared_strides[array];
      require(stride == 0 ? shared_stride == 0 : stride == size && shared_stride > 0,
              "the strides of ", p.arrays[array], " are not those of a dense array");
      if (stride == 0) continue;
      size *= axis.size;
      if (stride < p.runs[array] && stride == run && shared_stride == run) run *= axis.tile;
    }
    require(run == p.runs[array], "no run of ", p.runs[array], " is contiguous in a tile of ",
            p.arrays[array]);
    size *= array == kOut ? p.parts : 1;
    require(size == elements(p.arrays[array]) && size <= kMaxElements, "the axes describe ", size,
            " elements, which must be those of ", p.arrays[array], " and at most ", kMaxElements);
  }
}

void check_schedule(const Problem& p) {
  const DType type = p.arrays[kA].dtype, out = p.arrays[kOut].dtype;
  require((is_wide(type) || type == DType::kF64) && p.arrays[kB].dtype == type &&
              (out == type || (out == DType::kF32 && is_half(type))),
          "an einsum cannot make ", out, " of ", type, " and ", p.arrays[kB].dtype);
  const auto is = [&](int rows, int cols) { return p.core.rows == rows && p.core.cols == cols; };
  const bool is_large = p.core.uses_mma ? is(16, 8) || is(32, 16) || is(32, 32) : is(8, 8);
  const bool is_small = !p.core.uses_mma && (is(1, 1) || is(4, 1) || is(4, 4));
  require(is_small || (is_large && type != DType::kF64), "there is no core of ", p.core.rows, " x ",
          p.core.cols, " for ", type);
  constexpr std::string_view kDigits = "bmns";
  require(
      std::is_permutation(p.core_order.begin(), p.core_order.end(), kDigits.begin(), kDigits.end()),
      "'", p.core_order, "' must order the letters '", kDigits, "'");
  require(p.threads >= kWarpSize && p.threads <= kMaxThreads && p.threads % kWarpSize == 0 &&
              p.stages >= 2 && p.stages <= kMaxStages && p.slices >= 1 && p.slices <= p.threads &&
              p.parts >= 1 && p.blocks >= 1,
          "an einsum cannot have ", p.blocks, " blocks of ", p.threads, " threads, ", p.stages,
          " stages, ", p.slices, " slices and ", p.parts, " parts");
}

// Returns the elements from a tile's first in shared memory to its last.
int footprint(const Problem& p, int array) {
  int64_t span = 1, count = 1;
  for (const Axis& axis : p.axes) {
    span += int64_t{axis.tile - 1} * axis.shared_strides[array];
    count *= axis.strides[array] ? axis.tile : 1;
  }
  require(count <= span && span <= kMaxTileElements, "a tile of ", count, " elements cannot span ",
          span, " of shared memory");
  return span;
}

// Returns the most elements, up to `width`, that every run starts at a multiple of.
int aligned_width(const Problem& p, int array, int width) {
  width = std::gcd(width, p.runs[array]);
  for (const Axis& axis : p.axes) {
    const int stride = axis.strides[array];
    if (axis.tile < axis.size) width = std::gcd(width, std::gcd(axis.tile, axis.size) * stride);
    if (stride >= p.runs[array] && axis.tile > 1) {
      width = std::gcd(width, std::gcd(stride, axis.shared_strides[array]));
    }
  }
  return width;
}

void describe_tables(const Problem& p, Params& params) {
  int digit = 0;
  // The table has a digit for each axis that `stride_of` gives a stride.
  const auto add = [&](int table, const std::vector<Axis>& axes, auto stride_of) {
    TableParams& t = params.tables[table] = {params.table_entries, 1, digit, digit};
    for (const Axis& axis : axes) {
      const uint32_t stride = stride_of(axis);
      if (stride == 0 || axis.tile == 1) continue;
      params.digits[digit++] = {Divisor(axis.tile), stride};
      t.entries *= axis.tile;
    }
    t.end_digit = digit;
    params.table_entries += round_up(t.entries, kWarpSize);
  };
  const auto pair = [](int absent, Array low, Array high) {
    return [=](const Axis& axis) {
      const uint32_t both = axis.shared_strides[low] | uint32_t(axis.shared_strides[high]) << 16;
      return lacking(axis) == absent ? both : 0;
    };
  };
  add(kRows, p.axes, pair(kB, kA, kOut));
  add(kCols, p.axes, pair(kA, kB, kOut));
  add(kDepth, p.axes, pair(kOut, kA, kB));
  add(kBatch, p.axes, pair(kArrays, kA, kB));
  add(kBatchOfOut, p.axes,
      [](const Axis& axis) { return lacking(axis) == kArrays ? axis.shared_strides[kOut] : 0; });
  for (int array = 0; array < kArrays; ++array) {
    std::vector<Axis> outer;
    std::copy_if(p.axes.begin(), p.axes.end(), std::back_inserter(outer),
                 [&](const Axis& axis) { return axis.strides[array] >= p.runs[array]; });
    std::sort(outer.begin(), outer.end(),
              [&](const Axis& x, const Axis& y) { return x.strides[array] < y.strides[array]; });
    add(kRuns + 2 * array, outer, [&](const Axis& axis) { return axis.strides[array]; });
    add(kRuns + 2 * array + 1, outer, [&](const Axis& axis) { return axis.shared_strides[array]; });
  }
}

void describe_grid(const Problem& p, Params& params) {
  int tiles = 1;
  params.k_tiles = 1;
  for (size_t i = 0; i < p.axes.size(); ++i) {
    const Axis& axis = p.axes[i];
    int& weight = lacking(axis) == kOut ? params.k_tiles : tiles;
    const int count = ceil_div(axis.size, axis.tile);
    params.axes[i] = {{Divisor(weight), Divisor(count)}, axis.tile, axis.size - axis.tile, {}};
    std::copy_n(axis.strides, kArrays, params.axes[i].strides);
    weight *= count;
  }
  require(p.parts <= params.k_tiles && p.blocks <= tiles * p.parts, tiles, " tiles with ",
          params.k_tiles, " tiles of K are too few for ", p.parts, " parts and ", p.blocks,
          " blocks");
  params.tiles = Divisor(tiles);
  params.parts = p.parts;
  params.part_stride = elements(p.arrays[kOut]) / p.parts;
}

void describe_jobs(const Problem& p, Params& params) {
  const auto inverse = [](int weight) { return ceil_div(1u << 31, uint32_t(weight)); };
  params.jobs = 1;
  for (const char letter : p.core_order) {
    const auto [place, count] =
        letter == 'b'   ? std::pair(&params.batch, params.tables[kBatch].entries)
        : letter == 's' ? std::pair(&params.slice, p.slices)
        : letter == 'm'
            ? std::pair(&params.row_group, ceil_div(params.tables[kRows].entries, p.core.rows))
            : std::pair(&params.col_group, ceil_div(params.tables[kCols].entries, p.core.cols));
    require(int64_t{params.jobs} * count <= kMaxJobs, "a tile has over ", kMaxJobs, " jobs");
    *place = {inverse(params.jobs), inverse(params.jobs * count), count};
    params.jobs *= count;
  }
  const int cores = p.threads / (p.core.uses_mma ? kWarpSize : 1);
  require(params.k_tiles == 1 || params.jobs <= cores, cores, " cores cannot keep the sums of ",
          params.jobs, " jobs from one tile of K to the next");
}

void describe_arrays(const Problem& p, Params& params) {
  const int operand_bytes = bit_width(p.arrays[kA].dtype) / 8;
  int64_t offset = params.table_entries * sizeof(uint32_t);
  for (int array = 0; array < kArrays; ++array) {
    const bool is_out = array == kOut;
    const bool moves = std::any_of(p.axes.begin(), p.axes.end(), [&](const Axis& axis) {
      return axis.strides[array] != 0 && axis.tile < axis.size;
    });
    require(reinterpret_cast<uintptr_t>(p.arrays[array].data) % kVectorBytes == 0, p.arrays[array],
            " must start at a multiple of 16 bytes");
    const int width = aligned_width(p, array, is_out ? kStoreWidth : kVectorBytes / operand_bytes);
    const int per_run = p.runs[array] / width;
    // An odd number of vectors puts the slices of one element in different banks.
    const int bytes = footprint(p, array) * std::max(operand_bytes, is_out ? 4 : 0);
    const int pitch = (ceil_div(bytes, kVectorBytes) | 1) * kVectorBytes;
    params.arrays[array] = {
        p.arrays[array].data, width,       params.tables[kRuns + 2 * array].entries * per_run,
        Divisor(per_run),     int(offset), is_out || moves ? pitch : 0};
    offset += int64_t{pitch} * (is_out ? p.slices : moves ? p.stages : 1);
  }
  require(offset <= kMaxSharedBytes, "the tiles need ", offset, " bytes of shared memory");
  params.shared_bytes = offset;
}

}  // namespace

std::vector<Axis> parse_axes(std::string_view text) {
  const char *next = text.data(), *end = next + text.size();
  const auto number = [&] {
    int value = 0;
    const auto [rest, error] = std::from_chars(next, end, value);
    require(error == std::errc() && value >= 0, "'", text, "' does not describe whole axes");
    next = rest + (rest != end);
    return value;
  };
  std::vector<Axis> axes;
  while (next != end) {
    axes.push_back(
        {number(), number(), {number(), number(), number()}, {number(), number(), number()}});
  }
  return axes;
}

Params make_params(const Problem& p) {
  check_schedule(p);
  check_axes(p);
  for (int array = 0; array < kArrays; ++array) footprint(p, array);
  Params params{};
  params.stages = p.stages;
  params.narrows = is_half(p.arrays[kOut].dtype);
  describe_tables(p, params);
  describe_grid(p, params);
  describe_jobs(p, params);
  describe_arrays(p, params);
  return params;
}

void check(const Problem& problem) { make_params(problem); }

}  // namespace jaxgemm::einsum
