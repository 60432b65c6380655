// Dense -> block-scaled, in one pass over the input.
#include "common/device.h"
#include "passes/quantize/dense_tile.cuh"
#include "passes/quantize/scale_rules.cuh"

namespace jaxgemm {
namespace {

// Magnitudes are compared as integers, which puts NaN above everything.
template <int kLanes>
JAXGEMM_DEVICE float max_across_lanes(float amax) {
  uint32_t bits = __float_as_uint(amax);
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, lanes));
  }
  return __uint_as_float(bits);
}

// Each orientation has its own shared words, so that one can follow the other with no barrier.
template <bool kTransposed, int kRows>
JAXGEMM_DEVICE void max_across_tile(float (&amaxes)[kRows]) {
  __shared__ uint32_t warp_bits[kTileThreads / 32];
  uint32_t bits = 0;
#pragma unroll
  for (float amax : amaxes) bits = max(bits, __float_as_uint(amax));
  bits = __reduce_max_sync(kAllLanes, bits);
  if (threadIdx.x % 32 == 0) warp_bits[threadIdx.x / 32] = bits;
  __syncthreads();
#pragma unroll
  for (uint32_t other : warp_bits) bits = max(bits, other);
#pragma unroll
  for (float& amax : amaxes) amax = __uint_as_float(bits);
}

template <class Rule, DType kDense, bool kTransposed>
JAXGEMM_DEVICE void quantize_tile(const QuantizeProblem& problem, const TileGrid::Tile& tile) {
  using Codec = Element<Rule::kElement>;
  using Source = Patch<kDense, kTransposed, kRunLength>;
  const Conversion& c = problem.conversion;
  Source patch(tile);
  patch.load(c.dense);

  float amaxes[Source::kRows];
#pragma unroll
  for (int r = 0; r < Source::kRows; ++r) {
    const float amax = patch.amax(r);
    amaxes[r] = max_across_lanes<Rule::kBlockCols / kRunLength>(amax);
  }
  if constexpr (!std::is_same_v<Rule, Nvfp4Rule>) {
    constexpr float kLimit = kCeiling<Rule::kElement, kDense>;
    bool is_over = false;
#pragma unroll
    for (float amax : amaxes) is_over |= amax > kLimit;
    if (is_over && problem.rounding != Rounding::kNearest) patch.clip(kLimit);
  }
  const bool square_blocks = Rule::kBlockCols == kTileSize && c.block_rows == kTileSize;
  if (square_blocks) max_across_tile<kTransposed>(amaxes);

  // Addresses take 64-bit arithmetic, which done for each row would rival the conversion's.
  int64_t offset = c.values.offset(patch.batch, patch.row, patch.col);
  auto* scale = c.scales.at<decltype(Rule::scale)>(
      patch.batch, square_blocks ? patch.row / kTileSize : patch.row,
      unsigned(patch.col) / Rule::kBlockCols);
#pragma unroll
  for (int r = 0; r < Source::kRows;
       ++r, offset += c.values.row_stride, scale += c.scales.row_stride) {
    if (!patch.holds_row(c.values, r)) break;
    const int row = patch.row + r;
    const Rule rule(problem, amaxes[r], patch.batch, row);

    Vector<Rule::kElement, kRunLength> codes;
#pragma unroll
    for (int word = 0; word < codes.kWords; ++word) {
      float scaled[Codec::kPerWord];
#pragma unroll
      for (int i = 0; i < Codec::kPerWord; ++i) {
        scaled[i] = rule.apply(patch.get(r, word * Codec::kPerWord + i));
      }
      codes.words[word] = is_finite(amaxes[r]) ? Codec::encode_word(scaled) : 0;
    }
    codes.store(c.values, offset);

    if (patch.col % Rule::kBlockCols == 0 && (!square_blocks || row % kTileSize == 0)) {
      *scale = rule.scale;
    }
    if constexpr (std::is_same_v<Rule, Nvfp4Rule>) {
      if (patch.col == 0 && row < c.tensor_scale.rows) {
        *c.tensor_scale.at<float>(patch.batch, row) =
            Rule::tensor_scale(problem.tensor_amax, patch.batch, row);
      }
    }
  }
}

// Ampere converts to FP8 in software, which takes more registers.
template <DType kDense>
#if __CUDA_ARCH__ >= 900
constexpr int kBlocksPerSm = kDense == DType::kBF16 ? 3 : 2;
#else
constexpr int kBlocksPerSm = 1;
#endif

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
  quantize_tile<Rule, kDense, true>(problem.along_cols, {tile.batch, tile.col, tile.row});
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
