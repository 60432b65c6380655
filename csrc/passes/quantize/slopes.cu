// A gate's backward pass, which writes nothing but the five FP8 forms that the gradients need.
#include "common/device.h"
#include "epilogue/gate.cuh"
#include "passes/quantize/quantize_tile.cuh"

namespace jaxgemm {
namespace {

constexpr int kUnitCols = 8, kUnitsPerRow = kTileSize / kUnitCols;
using Unit = Vector<DType::kBF16, kUnitCols>;
enum Result { kOfG, kOfU, kHidden, kResults };
constexpr int kSharedBytes = kResults * kTileSize * kUnitsPerRow * sizeof(Unit);

// The swizzle spreads both orientations' reads over the banks.
JAXGEMM_DEVICE void* in_shared(int result, unsigned row, unsigned col) {
  extern __shared__ uint4 units[];
  const unsigned unit = col / kUnitCols ^ col / 64 ^ row / 16;
  return reinterpret_cast<uint16_t*>(units + (result * kTileSize + row) * kUnitsPerRow + unit) +
         col % kUnitCols;
}

template <class Function>
JAXGEMM_DEVICE void find_gradients(const QuantizeSlopes& p, const TileGrid::Tile& tile,
                                   Function gate) {
  constexpr int kStride = kTileThreads / kUnitsPerRow, kInFlight = Function::kIsPlain ? 4 : 2;
  const int col = threadIdx.x % kUnitsPerRow * kUnitCols;
#pragma unroll 1
  for (int first = 0; first < kTileSize; first += kInFlight * kStride) {
    Unit g[kInFlight] = {}, u[kInFlight] = {}, of_hidden[kInFlight] = {};
    float scores[kInFlight] = {};
    const auto row_of = [&](int i) { return first + i * kStride + threadIdx.x / kUnitsPerRow; };
    const auto is_inside = [&](int i) {
      return tile.row + row_of(i) < p.g.rows && tile.col + col < p.g.cols;
    };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!is_inside(i)) continue;
      scores[i] = p.scores ? __ldg(p.scores.at<const float>({}, tile.row + row_of(i))) : 1;
      const int64_t offset = p.g.offset(tile.batch, tile.row + row_of(i), tile.col + col);
      g[i].load(p.g, offset);
      u[i].load(p.u, offset);
      of_hidden[i].load(p.hidden_gradient, offset);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Slopes<kUnitCols> slopes(gate, g[i].words, u[i].words, of_hidden[i].words, scores[i]);
      const auto put = [&](Result result, const uint32_t (&words)[4]) {
        *static_cast<uint4*>(in_shared(result, row_of(i), col)) = {words[0], words[1], words[2],
                                                                   words[3]};
      };
      put(kOfG, slopes.g);
      put(kOfU, slopes.u);
      put(kHidden, slopes.hidden);
      if (p.scores) {
        slopes.store_score_part(p.score_parts, is_inside(i), tile.row + row_of(i), tile.col + col);
      }
    }
  }
}

template <bool kTransposed>
JAXGEMM_DEVICE void quantize_result(int result, const QuantizeProblem& problem,
                                    const TileGrid::Tile& tile) {
  Patch<DType::kBF16, kTransposed, kRunLength> patch(
      kTransposed ? TileGrid::Tile{tile.batch, tile.col, tile.row} : tile);
  patch.load_copy([&](int row, int col) { return in_shared(result, row, col); });
  quantize_patch<BlockFp8Rule>(problem, patch);
}

// Memory would otherwise idle while an SM's blocks quantize.
JAXGEMM_DEVICE void prefetch(const QuantizeSlopes& p, const TileGrid::Tile& tile) {
  const int row = tile.row + threadIdx.x / 2, col = tile.col + threadIdx.x % 2 * kTileSize / 2;
  if (row >= p.g.rows || col >= p.g.cols) return;
  prefetch_to_l2(p.g.at<uint16_t>(tile.batch, row, col));
  prefetch_to_l2(p.u.at<uint16_t>(tile.batch, row, col));
  prefetch_to_l2(p.hidden_gradient.at<uint16_t>(tile.batch, row, col));
}

__global__ void __launch_bounds__(kTileThreads, 2)
    quantize_slopes_kernel(const __grid_constant__ QuantizeSlopes p, const TileGrid grid,
                           const int ahead) {
  const TileGrid::Tile tile = grid.tile(blockIdx.x);
  with_gate(p.gate, [&](auto gate) { find_gradients(p, tile, gate); });
  if (blockIdx.x + ahead < grid.count()) prefetch(p, grid.tile(blockIdx.x + ahead));
  __syncthreads();
#pragma unroll 1
  for (int result = kOfG; result < kHidden; ++result) {
    quantize_result<false>(result, p.along_rows[result], tile);
  }
#pragma unroll 1
  for (int result = kOfG; result < kResults; ++result) {
    quantize_result<true>(result, p.along_cols[result], tile);
  }
}

}  // namespace

void load_quantize_slopes() { load_kernel<quantize_slopes_kernel>(kSharedBytes); }

void launch_quantize_slopes(const QuantizeSlopes& problem, cudaStream_t stream) {
  const TileGrid grid(problem.g);
  launch_kernel(load_kernel<quantize_slopes_kernel>(kSharedBytes),
                {dim3(grid.count()), kTileThreads, stream, kSharedBytes}, problem, grid,
                2 * sm_count());
}

}  // namespace jaxgemm
