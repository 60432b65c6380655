#include "common/device.h"
#include "passes/mirror/mirror.h"
#include "product/tile_scheduler.h"

namespace jaxgemm {
namespace {

constexpr int kThreads = 256;
constexpr int kLargestSide = 64;
constexpr int kElements = kLargestSide * kLargestSide;
constexpr int kTurns = kElements / kThreads;

// A square has the matrix's side, up to a power of two, so a block takes many tiny matrices. The
// least square is one thread's work.
int side_shift(const Matrix& m) {
  int shift = 2;
  while (1 << shift < std::min(m.rows, kLargestSide)) ++shift;
  return shift;
}

// A block's squares pass through shared memory, so that it both reads and writes along rows.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    mirror_kernel(const __grid_constant__ Matrix m, const TileScheduler squares, int shift) {
  __shared__ Bits staged[kElements];
  const int threads = (1 << 2 * shift) / kTurns, own = threadIdx.x * kTurns >> 2 * shift;
  const int index = blockIdx.x * (kElements >> 2 * shift) + own;
  const TileOrigin square = squares.origin_in_triangle(min(index, squares.count() - 1));
  const int rows = index < squares.count() ? m.rows - square.row : 0;
  // Calls visit(turn, slow, fast) with the position in the square of each of the thread's elements.
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int element = turn * threads + (threadIdx.x & (threads - 1));
      visit(turn, element >> shift, element & ((1 << shift) - 1));
    }
  };
  const auto is_below = [&](int row, int col) {
    return row < rows && square.col + col < square.row + row;
  };
  // Each row is permuted differently, which spreads a column over the banks.
  const auto slot = [&](int row, int col) -> Bits& {
    return staged[(((own << shift) + row) << shift) + (col ^ row)];
  };

  await_earlier_kernels();
  const Bits* source = m.at<Bits>(square.batch, square.row, square.col);
  Bits values[kTurns];
  for_each([&](int turn, int row, int col) {
    values[turn] = is_below(row, col) ? source[row * m.row_stride + col * m.col_stride] : 0;
  });
  for_each([&](int turn, int row, int col) { slot(row, col) = values[turn]; });
  __syncthreads();
  Bits* target = m.at<Bits>(square.batch, square.col, square.row);
  for_each([&](int, int col, int row) {
    if (is_below(row, col)) target[col * m.row_stride + row * m.col_stride] = slot(row, col);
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
