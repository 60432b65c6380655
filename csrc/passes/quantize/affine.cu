// Applies the affine map on a tile's way to shared memory, and quantizes it from there.
#include "common/device.h"
#include "passes/quantize/affine.h"
#include "passes/quantize/shared_tile.cuh"
#include "product/tile_scheduler.h"

namespace jaxgemm {
namespace {

// A thread's columns of a gain or a bias. They are loaded again only for another example.
class ColumnTerm {
 public:
  JAXGEMM_DEVICE explicit ColumnTerm(float neutral) {
    values.fill([&](int) { return neutral; });
  }

  JAXGEMM_DEVICE void move_to(const Matrix& term, const Divisor& example_rows, int row, int col) {
    const int example = example_rows.divide(row).quotient;
    if (!term || example == example_) return;
    example_ = example;
    if (term.dtype == DType::kF32) return values.load(term, term.offset({}, example, col));
    Unit narrow;
    narrow.load(term, term.offset({}, example, col));
    values.fill([&](int i) { return narrow.get(i); });
  }

  Vector<DType::kF32, kUnitCols> values;

 private:
  int example_ = -1;
};

struct Walk {
  TileScheduler tiles;
  Divisor gain_rows, bias_rows;  // So many rows of `x` share a row of that term.
};

template <DType kSource, DType kDense>
JAXGEMM_DEVICE void map_to_shared(const QuantizeAffine& p, const Walk& walk,
                                  const TileOrigin& tile) {
  constexpr int kStride = kTileThreads / kUnitsPerRow, kTurns = kTileSize / kStride;
  constexpr int kInFlight = 128 / bit_width(kSource);
  const int unit = threadIdx.x % kUnitsPerRow, col = unit * kUnitCols;
  const int rows = p.x.rows - tile.row, rows_before = tile.batch_element * p.x.rows + tile.row;
  const auto row_of = [&](int turn) -> int { return turn * kStride + threadIdx.x / kUnitsPerRow; };
  const auto is_inside = [&](int turn) { return row_of(turn) < rows && tile.col + col < p.x.cols; };

  // The 16 lanes that take the same 8 rows hold those rows' shifts and factors between them.
  static_assert(kUnitsPerRow == 2 * kTurns);
  const auto* of_rows = static_cast<const float*>(unit < kTurns ? p.shift.data : p.factor.data);
  const int own_row = row_of(unit % kTurns);
  const float held =
      of_rows && own_row < rows ? __ldg(of_rows + rows_before + own_row) : float(unit >= kTurns);
  ColumnTerm gain(1), bias(-0.0f);  // Adding +0 would change the sign of a zero.
#pragma unroll 1
  for (int first = 0; first < kTurns; first += kInFlight) {
    Vector<kSource, kUnitCols> x[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t row = rows_before + row_of(first + i);
      if (is_inside(first + i)) x[i].load(p.x, row * p.x.cols + tile.col + col);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int turn = first + i;
      const float shift = __shfl_sync(kAllLanes, held, turn, kUnitsPerRow);
      const float factor = __shfl_sync(kAllLanes, held, kTurns + turn, kUnitsPerRow);
      Vector<kDense, kUnitCols> y = {};
      if (is_inside(turn)) {
        gain.move_to(p.gain, walk.gain_rows, rows_before + row_of(turn), tile.col + col);
        bias.move_to(p.bias, walk.bias_rows, rows_before + row_of(turn), tile.col + col);
        y.fill([&](int j) {
          return fmaf((x[i].get(j) - shift) * factor, gain.values.get(j), bias.values.get(j));
        });
      }
#pragma unroll
      for (int piece = 0; piece < y.kPieces; ++piece) {
        void* target = in_shared<kDense>(0, row_of(turn), col + piece * kUnitCols / y.kPieces);
        *static_cast<uint4*>(target) = y.pieces[piece];
      }
    }
  }
}

template <DType kDense>
constexpr int kSharedBytes = kSharedTileBytes * bit_width(kDense) / 16;

template <class Rule, DType kDense>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm<kDense>)
    quantize_affine_kernel(const __grid_constant__ QuantizeAffine p, const Walk walk) {
  const TileOrigin origin = walk.tiles.origin(blockIdx.x);
  if (p.x.dtype == DType::kF32) {
    map_to_shared<DType::kF32, kDense>(p, walk, origin);
  } else {
    map_to_shared<DType::kBF16, kDense>(p, walk, origin);
  }
  __syncthreads();
  const TileGrid::Tile tile{origin.batch, origin.row, origin.col};
  if (p.along_rows.conversion.values) {
    quantize_shared_tile<false, Rule, kDense>(0, p.along_rows, tile);
  }
  if (p.along_cols.conversion.values) {
    quantize_shared_tile<true, Rule, kDense>(0, p.along_cols, tile);
  }
}

template <DType kDense>
auto loaded_kernel(int block_cols) {
  using Mx = MxRule<DType::kE4M3>;
  return block_cols == Mx::kBlockCols
             ? load_kernel<quantize_affine_kernel<Mx, kDense>>(kSharedBytes<kDense>)
             : load_kernel<quantize_affine_kernel<BlockFp8Rule, kDense>>(kSharedBytes<kDense>);
}

auto loaded_kernel(const Conversion& c) {
  return c.dense.dtype == DType::kF32 ? loaded_kernel<DType::kF32>(c.block_cols)
                                      : loaded_kernel<DType::kBF16>(c.block_cols);
}

}  // namespace

void load_quantize_affine(const QuantizeAffine& p) { loaded_kernel(p.either()); }

void launch_quantize_affine(const QuantizeAffine& p, cudaStream_t stream) {
  const Walk walk{{p.x, kTileSize, kTileSize, kSharedTileBand},
                  Divisor(p.x.total_rows() / p.gain.rows),
                  Divisor(p.x.total_rows() / p.bias.rows)};
  const int shared_bytes = kSharedTileBytes * bit_width(p.either().dense.dtype) / 16;
  launch_kernel(loaded_kernel(p.either()),
                {dim3(TileGrid(p.x).count()), kTileThreads, stream, shared_bytes}, p, walk);
}

}  // namespace jaxgemm
