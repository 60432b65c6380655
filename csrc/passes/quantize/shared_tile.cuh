// Tiles of dense numbers in shared memory, from which either orientation is quantized.
#pragma once

#include "passes/quantize/quantize_tile.cuh"

namespace jaxgemm {

constexpr int kUnitCols = 8, kUnitsPerRow = kTileSize / kUnitCols;
using Unit = Vector<DType::kBF16, kUnitCols>;
constexpr int kSharedTileBytes = kTileSize * kUnitsPerRow * sizeof(Unit);
// Walking the tiles in bands of this many writes the neighbours of both orientations while L2 still
// holds their cache lines.
constexpr int kSharedTileBand = 16;

// The swizzle spreads both orientations' reads over the banks.
template <DType kDense = DType::kBF16>
JAXGEMM_DEVICE void* in_shared(int index, unsigned row, unsigned col) {
  extern __shared__ uint4 pieces[];
  constexpr int kBytes = bit_width(kDense) / 8, kPieceCols = sizeof(uint4) / kBytes;
  const unsigned piece = col / kPieceCols ^ col / (8 * kPieceCols) ^ row / 16;
  uint4* const first = pieces + (index * kTileSize + row) * (kTileSize / kPieceCols);
  return reinterpret_cast<char*>(first + piece) + col % kPieceCols * kBytes;
}

template <bool kTransposed, class Rule = BlockFp8Rule, DType kDense = DType::kBF16>
JAXGEMM_DEVICE void quantize_shared_tile(int index, const QuantizeProblem& problem,
                                         const TileGrid::Tile& tile) {
  Patch<kDense, kTransposed, kRunLength> patch(
      kTransposed ? TileGrid::Tile{tile.batch, tile.col, tile.row} : tile);
  patch.load_copy([&](int row, int col) { return in_shared<kDense>(index, row, col); });
  quantize_patch<Rule>(problem, patch);
}

}  // namespace jaxgemm
