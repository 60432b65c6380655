// Moves rows into the experts' order and back. Each kernel goes token by token, so that a token's
// row comes from memory only once.
#include <cutlass/arch/memory_sm80.h>

#include "common/warp.h"
#include "passes/quantize/shared_tile.cuh"
#include "passes/routing/routing.h"

namespace jaxgemm {
namespace {

constexpr int kThreads = 256;

// A warp works on one token, and each of its lanes takes this many vectors.
constexpr int kSpreadUnits = 2, kSpreadCols = kSpreadUnits * kWarpSize * kUnitCols;

struct PlainUnit {
  Unit unit;

  JAXGEMM_DEVICE explicit PlainUnit(Rounding) : unit{} {}

  JAXGEMM_DEVICE PlainUnit(const Unit& given, Rounding) : unit(given) {}

  JAXGEMM_DEVICE void store(const Spreading& p, int row, int col) const {
    unit.store(p.values, p.values.offset({}, row, col));
  }
};

// A vector of a row in block FP8. Half a warp holds each block.
struct QuantizedUnit {
  Vector<DType::kE4M3, kUnitCols> codes;
  float scale;

  // This makes zeros directly, because CUDA 12.9's ptxas reads an unset register if it can see that
  // a word's halves are equal.
  JAXGEMM_DEVICE explicit QuantizedUnit(Rounding rounding)
      : codes{}, scale(BlockFp8Rule(rounding, 0).scale) {}

  JAXGEMM_DEVICE QuantizedUnit(Unit unit, Rounding rounding) {
    using Codec = Element<DType::kE4M3>;
    constexpr float kLimit = kCeiling<DType::kE4M3, DType::kBF16>;
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < Unit::kWords; ++i) most = __vmaxu2(most, unit.words[i] & 0x7FFF7FFF);
    const float amax = max_across_lanes<kScaleBlock / kUnitCols>(
        __uint_as_float(max(most << 16, most & 0xFFFF0000)));
    if (amax > kLimit && rounding != Rounding::kNearest) {
      unit.fill([&](int i) { return fminf(fmaxf(unit.get(i), -kLimit), kLimit); });
    }
    const BlockFp8Rule rule(rounding, amax);
    scale = rule.scale;
#pragma unroll
    for (int word = 0; word < codes.kWords; ++word) {
      float scaled[Codec::kPerWord];
#pragma unroll
      for (int i = 0; i < Codec::kPerWord; ++i)
        scaled[i] = rule.apply(unit.get(word * Codec::kPerWord + i));
      codes.words[word] = is_finite(amax) ? Codec::encode_word(scaled) : 0;
    }
  }

  JAXGEMM_DEVICE void store(const Spreading& p, int row, int col) const {
    codes.store(p.values, p.values.offset({}, row, col));
    if (col % kScaleBlock == 0) *p.scales.at<float>({}, row, col / kScaleBlock) = scale;
  }
};

// The warps of token t copy it to its k sorted rows. They also clear those of the rows k * t to k *
// (t + 1) - 1 that belong to no token.
template <class Stored>
__global__ void __launch_bounds__(kThreads, 4)
    spread_kernel(const __grid_constant__ Spreading p, const Divisor pieces) {
  const auto [token, piece] =
      pieces.divide(blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize);
  const int k = p.rows.cols, first_col = piece * kSpreadCols + lane_index() * kUnitCols;
  constexpr int kStride = kWarpSize * kUnitCols;
  Unit units[kSpreadUnits] = {};
#pragma unroll
  for (int i = 0; i < kSpreadUnits; ++i) {
    const int col = first_col + i * kStride;
    if (token < p.x.rows && col < p.x.cols) units[i].load(p.x, p.x.offset({}, token, col));
  }
  const Stored left(units[0], p.rounding), right(units[1], p.rounding);
  const auto store = [&](const Stored& first, const Stored& second, int row) {
    if (first_col < p.x.cols) first.store(p, row, first_col);
    if (first_col + kStride < p.x.cols) second.store(p, row, first_col + kStride);
  };
  await_earlier_kernels();
  const int64_t end = min(int64_t{token + 1} * k, int64_t{p.tokens.cols});
#pragma unroll 1
  for (int64_t first = int64_t{token} * k; first < end; first += kWarpSize) {
    const int index = first + lane_index();
    const uint32_t row =
        index < end && token < p.x.rows ? __ldcg(static_cast<const int*>(p.rows.data) + index) : -1;
    const bool is_empty = index < end && __ldcg(static_cast<const int*>(p.tokens.data) + index) < 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, row < p.tokens.cols); lanes;
         lanes &= lanes - 1) {
      store(left, right, __shfl_sync(kAllLanes, row, __ffs(lanes) - 1));
    }
    for (uint32_t lanes = __ballot_sync(kAllLanes, is_empty); lanes; lanes &= lanes - 1) {
      const Stored zeros(p.rounding);
      store(zeros, zeros, first + __ffs(lanes) - 1);
    }
  }
}

// The tiles run along the sorted rows first, so the columns of `x` that they read stay in L2.
__global__ void __launch_bounds__(kTileThreads, 3)
    spread_transposed_kernel(const __grid_constant__ QuantizeProblem problem,
                             const __grid_constant__ Matrix x, const int32_t* tokens,
                             const TileGrid grid) {
  constexpr int kStride = kTileThreads / kUnitsPerRow;
  const TileGrid::Tile transposed_tile = grid.tile(blockIdx.x);
  const int first = threadIdx.x / kUnitsPerRow, col = threadIdx.x % kUnitsPerRow * kUnitCols;
  // The instructions set this kernel's pace, so each row gets only one multiplication.
  const uint16_t* source = static_cast<const uint16_t*>(x.data) + transposed_tile.row + col;
  const uint32_t rows = transposed_tile.row + col < x.cols ? x.rows : 0, stride = x.cols;
  const int32_t* own_tokens = tokens + transposed_tile.col + first;
  uint32_t picked[kTileSize / kStride];
#pragma unroll
  for (int i = 0; i < kTileSize / kStride; ++i) picked[i] = __ldg(own_tokens + i * kStride);
#pragma unroll
  for (int i = 0; i < kTileSize / kStride; ++i) {
    const bool is_inside = picked[i] < rows;
    cutlass::arch::cp_async_zfill<sizeof(Unit), cutlass::arch::CacheOperation::Global>(
        in_shared(0, first + i * kStride, col),
        is_inside ? source + uint64_t{picked[i]} * stride : x.data, is_inside);
  }
  cutlass::arch::cp_async_fence();
  cutlass::arch::cp_async_wait<0>();
  __syncthreads();
  quantize_shared_tile<true>(0, problem, {{}, transposed_tile.col, transposed_tile.row});
}

// Each thread computes one vector of one token.
__global__ void __launch_bounds__(kThreads, 4)
    combine_kernel(const __grid_constant__ Combining p, const Divisor units) {
  constexpr int kInFlight = 4;
  const auto [token, unit] = units.divide(blockIdx.x * kThreads + threadIdx.x);
  if (token >= p.out.rows) return;
  const int col = unit * kUnitCols, k = p.rows.cols;
  float accum[kUnitCols] = {};
#pragma unroll 1
  for (int first = 0; first < k; first += kInFlight) {
    const int64_t choice = int64_t{token} * k + first;
    const auto read = [&](const Matrix& m, int j) -> uint32_t {
      return first + j < k ? __ldg(static_cast<const int*>(m.data) + choice + j) : -1;
    };
    uint32_t rows[kInFlight];
    float scores[kInFlight];
    Unit terms[kInFlight] = {};
    const auto add_terms = [&] {
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
#pragma unroll
        for (int i = 0; i < kUnitCols; ++i) accum[i] += scores[j] * terms[j].get(i);
      }
    };
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) rows[j] = read(p.rows, j);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (rows[j] < p.y.rows) terms[j].load(p.y, p.y.offset({}, rows[j], col));
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      scores[j] = 1;
      if (rows[j] >= p.y.rows || !p.scores) continue;
      scores[j] = load_as_float(p.scores.data, p.scores.dtype, choice + j);
    }
    add_terms();
    if (!p.biases) continue;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const uint32_t expert = read(p.experts, j);
      if (expert < p.biases.rows) terms[j].load(p.biases, p.biases.offset({}, expert, col));
    }
    add_terms();
  }
  Unit out;
  out.fill([&](int i) { return accum[i]; });
  out.store(p.out, p.out.offset({}, token, col));
}

}  // namespace

void load_moves() {
  load_kernel<spread_kernel<PlainUnit>>();
  load_kernel<spread_kernel<QuantizedUnit>>();
  load_kernel<spread_transposed_kernel>(kSharedTileBytes);
  load_kernel<combine_kernel>();
}

void launch_routing(const Spreading& p, Start start, cudaStream_t stream) {
  load_moves();
  const int pieces = ceil_div(p.x.cols, kSpreadCols);
  const dim3 grid(ceil_div(ceil_div(p.tokens.cols, p.rows.cols) * pieces, kThreads / kWarpSize));
  launch_kernel(p.scales ? spread_kernel<QuantizedUnit> : spread_kernel<PlainUnit>,
                {grid, kThreads, stream, 0, start}, p, Divisor(pieces));
}

void launch_routing(const TransposedSpreading& p, cudaStream_t stream) {
  load_moves();
  const QuantizeProblem problem{{{}, p.values, p.scales, {}, 1, kScaleBlock}, {}, p.rounding};
  const TileGrid grid(p.values);
  launch_kernel(spread_transposed_kernel,
                {dim3(grid.count()), kTileThreads, stream, kSharedTileBytes}, problem, p.x,
                static_cast<const int32_t*>(p.tokens.data), grid);
}

void launch_routing(const Combining& p, cudaStream_t stream) {
  load_moves();
  const int units = p.out.cols / kUnitCols;
  launch_kernel(combine_kernel, {dim3(ceil_div(p.out.rows * units, kThreads)), kThreads, stream}, p,
                Divisor(units));
}

}  // namespace jaxgemm
