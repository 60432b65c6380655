// The backward pass of a gate or an activation. It writes nothing but the forms that the
// gradients' products read, and partial sums for the biases' gradients.
#include "common/device.h"
#include "epilogue/gate.cuh"
#include "passes/quantize/shared_tile.cuh"
#include "product/tile_scheduler.h"

namespace jaxgemm {
namespace {

enum Result { kOfG, kOfU, kHidden, kResults };

// Shared memory has a tile for each result from this one on.
template <bool kHasGate>
constexpr int kFirst = kHasGate ? kOfG : kOfU;

template <bool kHasGate>
constexpr int kSharedBytes = (kResults - kFirst<kHasGate>)*kSharedTileBytes;

template <class Function>
JAXGEMM_DEVICE void find_gradients(const QuantizeDerivatives& p, const TileGrid::Tile& tile,
                                   Function gate) {
  constexpr int kStride = kTileThreads / kUnitsPerRow, kInFlight = Function::kIsPlain ? 4 : 2;
  constexpr bool kHasGate = Function::kHasGate;
  const int col = threadIdx.x % kUnitsPerRow * kUnitCols;
#pragma unroll 1
  for (int first = 0; first < kTileSize; first += kInFlight * kStride) {
    Unit g[kInFlight] = {}, u[kInFlight] = {}, of_hidden[kInFlight] = {};
    float scores[kInFlight] = {};
    const auto row_of = [&](int i) { return first + i * kStride + threadIdx.x / kUnitsPerRow; };
    const auto is_inside = [&](int i) {
      return tile.row + row_of(i) < p.u.rows && tile.col + col < p.u.cols;
    };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!is_inside(i)) continue;
      scores[i] =
          kHasGate && p.scores ? __ldg(p.scores.at<const float>({}, tile.row + row_of(i))) : 1;
      const int64_t offset = p.u.offset(tile.batch, tile.row + row_of(i), tile.col + col);
      if constexpr (kHasGate) g[i].load(p.g, offset);
      u[i].load(p.u, offset);
      of_hidden[i].load(p.hidden_gradient, offset);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const GateDerivatives<kUnitCols> derivatives(gate, g[i].words, u[i].words, of_hidden[i].words,
                                                   scores[i]);
      const auto put = [&](Result result, const uint32_t (&words)[4]) {
        *static_cast<uint4*>(in_shared(result - kFirst<kHasGate>, row_of(i), col)) = {
            words[0], words[1], words[2], words[3]};
      };
      if constexpr (kHasGate) put(kOfG, derivatives.g);
      put(kOfU, derivatives.u);
      put(kHidden, derivatives.hidden);
      if (kHasGate && p.scores) {
        derivatives.store_score_part(p.score_parts, is_inside(i), tile.row + row_of(i),
                                     tile.col + col);
      }
    }
  }
}

JAXGEMM_DEVICE void sum_shared_tile(int index, const Matrix& sums, const TileGrid::Tile& tile) {
  Patch<DType::kBF16, /*kTransposed=*/true, kRunLength> patch({tile.batch, tile.col, tile.row});
  patch.load_copy([&](int row, int col) { return in_shared(index, row, col); });
  sum_columns(patch, sums);
}

JAXGEMM_DEVICE void store_shared_tile(int index, const Matrix& m, const TileGrid::Tile& tile) {
  Patch<DType::kBF16, /*kTransposed=*/false, kUnitCols> patch(tile);
  patch.load_copy([&](int row, int col) { return in_shared(index, row, col); });
  patch.store(m, [&](int row, int col) { return patch.get(row, col); });
}

template <bool kHasGate>
__global__ void __launch_bounds__(kTileThreads, 2)
    quantize_derivatives_kernel(const __grid_constant__ QuantizeDerivatives p,
                                const TileScheduler grid) {
  const TileOrigin origin = grid.origin(blockIdx.x);
  const TileGrid::Tile tile{origin.batch, origin.row, origin.col};
  with_gate<kHasGate, /*kPlainGelu=*/true>(p.gate,
                                           [&](auto gate) { find_gradients(p, tile, gate); });
  __syncthreads();
#pragma unroll 1
  for (int result = kFirst<kHasGate>; result < kHidden; ++result) {
    quantize_shared_tile<false>(result - kFirst<kHasGate>, p.along_rows[result], tile);
    if (p.column_sums[result])
      sum_shared_tile(result - kFirst<kHasGate>, p.column_sums[result], tile);
  }
#pragma unroll 1
  for (int result = kFirst<kHasGate>; result < kResults; ++result) {
    if (p.dense[result]) {
      store_shared_tile(result - kFirst<kHasGate>, p.dense[result], tile);
    } else {
      quantize_shared_tile<true>(result - kFirst<kHasGate>, p.along_cols[result], tile);
    }
  }
}

template <bool kHasGate>
auto load() {
  return load_kernel<quantize_derivatives_kernel<kHasGate>>(kSharedBytes<kHasGate>);
}

}  // namespace

void load_quantize_derivatives() {
  load<true>();
  load<false>();
}

void launch_quantize_derivatives(const QuantizeDerivatives& problem, cudaStream_t stream) {
  const TileScheduler grid(problem.u, kTileSize, kTileSize, kSharedTileBand);
  const int shared_bytes = problem.g ? kSharedBytes<true> : kSharedBytes<false>;
  launch_kernel(problem.g ? load<true>() : load<false>(),
                {dim3(TileGrid(problem.u).count()), kTileThreads, stream, shared_bytes}, problem,
                grid);
}

}  // namespace jaxgemm
