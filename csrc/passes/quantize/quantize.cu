// Quantizes a dense matrix to a block-scaled one, in one pass over the input.
#include "common/device.h"
#include "passes/quantize/quantize_tile.cuh"

namespace jaxgemm {
namespace {

template <class Rule, DType kDense, bool kTransposed>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kDense>)
    quantize_kernel(const __grid_constant__ QuantizeProblem problem, const TileGrid grid) {
  quantize_tile<Rule, kDense, kTransposed>(problem, grid.tile(blockIdx.x));
}

// The second orientation finds its tile in the cache, so memory is read once.
template <class Rule, DType kDense>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kDense>)
    quantize_both_kernel(const __grid_constant__ QuantizeBoth problem, const TileGrid grid) {
  const TileGrid::Tile tile = grid.tile(blockIdx.x);
  quantize_tile<Rule, kDense, false>(problem.along_rows, tile);
  Patch<kDense, true, kRunLength> columns({tile.batch, tile.col, tile.row});
  columns.load(problem.along_cols.conversion.dense);
  if (problem.column_sums) sum_columns(columns, problem.column_sums);
  quantize_patch<Rule>(problem.along_cols, columns);
}

auto loaded_kernel_for_both(const Conversion& c) {
  void (*kernel)(QuantizeBoth, TileGrid);
  with_dense_layout(c.dense, [&](auto type, auto) {
    kernel = c.block_cols == BlockFp8Rule::kBlockCols
                 ? load_kernel<quantize_both_kernel<BlockFp8Rule, type.value>>()
                 : load_kernel<quantize_both_kernel<MxRule<DType::kE4M3>, type.value>>();
  });
  return kernel;
}

using Kernel = void (*)(QuantizeProblem, TileGrid);

template <class Rule>
Kernel loaded_kernel(const Matrix& dense) {
  Kernel kernel;
  with_dense_layout(dense, [&](auto type, auto transposed) {
    kernel = load_kernel<quantize_kernel<Rule, type.value, transposed.value>>();
  });
  return kernel;
}

Kernel loaded_kernel(const Conversion& c) {
  if (c.block_cols == BlockFp8Rule::kBlockCols) return loaded_kernel<BlockFp8Rule>(c.dense);
  if (c.block_cols == Nvfp4Rule::kBlockCols) return loaded_kernel<Nvfp4Rule>(c.dense);
  switch (c.values.dtype) {
    case DType::kE4M3:
      return loaded_kernel<MxRule<DType::kE4M3>>(c.dense);
    case DType::kE5M2:
      return loaded_kernel<MxRule<DType::kE5M2>>(c.dense);
    default:
      return loaded_kernel<MxRule<DType::kE2M1>>(c.dense);
  }
}

}  // namespace

void load_quantize(const Conversion& conversion) { loaded_kernel(conversion); }

void launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  const TileGrid grid(problem.conversion.dense);
  launch_kernel(loaded_kernel(problem.conversion), {dim3(grid.count()), kTileThreads, stream},
                problem, grid);
}

void load_quantize_both(const Conversion& along_rows) { loaded_kernel_for_both(along_rows); }

void launch_quantize_both(const QuantizeBoth& problem, cudaStream_t stream) {
  const Conversion& c = problem.along_rows.conversion;
  const TileGrid grid(c.dense);
  launch_kernel(loaded_kernel_for_both(c), {dim3(grid.count()), kTileThreads, stream}, problem,
                grid);
}

}  // namespace jaxgemm
