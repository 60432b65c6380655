#include "common/device.h"
#include "passes/mirror/mirror.h"
#include "product/tile_scheduler.h"

namespace jaxgemm {
namespace {

constexpr int kThreads = 256;
constexpr int kLargestSide = 64;
constexpr int kElements = kLargestSide * kLargestSide;
constexpr int kTurns = kElements / kThreads;

// A square has the matrix's side, up to a power of two, so a block takes many tiny matrices.
int side_shift(const Matrix& m) {
  int shift = 0;
  while (1 << shift < std::min(m.rows, kLargestSide)) ++shift;
  return shift;
}

// A block's squares pass through shared memory, so that it both reads and writes along rows.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    mirror_kernel(const __grid_constant__ Matrix m, const TileScheduler squares, int shift) {
  __shared__ Bits staged[kElements];
  const int side = 1 << shift, squares_per_block = kElements >> 2 * shift;
  // Calls visit(the square, the start of its elements in `staged`, row, column) for each of the
  // thread's elements.
  const auto for_each = [&](auto visit) {
    TileOrigin square{};
    int placed = -1;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int element = turn * kThreads + threadIdx.x, own = element >> 2 * shift;
      const int index = blockIdx.x * squares_per_block + own;
      if (index >= squares.count()) break;
      if (own != placed) square = squares.origin_in_triangle(index);
      placed = own;
      visit(square, own << 2 * shift, element >> shift & (side - 1), element & (side - 1));
    }
  };
  // Each row is permuted differently, which spreads a column over the banks.
  const auto offset = [&](int row, int col) { return (row << shift) + (col ^ row); };

  await_earlier_kernels();
  for_each([&](const TileOrigin& square, int start, int row, int col) {
    if (square.row + row < m.rows && square.col + col < square.row + row) {
      staged[start + offset(row, col)] =
          __ldcg(m.at<Bits>(square.batch, square.row + row, square.col + col));
    }
  });
  __syncthreads();
  for_each([&](const TileOrigin& square, int start, int col, int row) {
    if (square.row + row < m.rows && square.col + col < square.row + row) {
      *m.at<Bits>(square.batch, square.col + col, square.row + row) =
          staged[start + offset(row, col)];
    }
  });
}

auto loaded_kernel(int bits) {
  return bits == 64   ? load_kernel<mirror_kernel<uint64_t>>()
         : bits == 32 ? load_kernel<mirror_kernel<uint32_t>>()
                      : load_kernel<mirror_kernel<uint16_t>>();
}

}  // namespace

void check_mirror(const Matrix& m) {
  const int side = 1 << side_shift(m);
  require(m.rows == m.cols && bit_width(m.dtype) >= 16,
          "only square matrices of floats can be mirrored, not ", m);
  require(TileScheduler::count(m, side, side, 0) <= INT32_MAX - kElements, "the result ", m,
          " has too many matrices to mirror: split the batch");
}

void load_mirror() {
  for (int bits : {16, 32, 64}) loaded_kernel(bits);
}

void launch_mirror(const Matrix& m, cudaStream_t stream) {
  const int shift = side_shift(m);
  const auto squares = TileScheduler::of_triangle(m, 1 << shift, 1 << shift, /*band=*/8);
  const dim3 blocks(ceil_div(squares.count(), kElements >> 2 * shift));
  launch_kernel(loaded_kernel(bit_width(m.dtype)), {blocks, kThreads, stream, 0, Start::kEarly}, m,
                squares, shift);
}

}  // namespace jaxgemm
