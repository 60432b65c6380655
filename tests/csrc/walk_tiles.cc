// Prints the tile scheduler's walk, for test_tile_scheduler.py.
// Usage: walk_tiles OUTER INNER ROWS COLS TILE_ROWS TILE_COLS BAND K_TILES SPLITS IS_TRIANGLE
#include <cstdio>
#include <cstdlib>

#include "product/tile_scheduler.h"

int main(int, char** argv) {
  using namespace jaxgemm;
  const auto argument = [&](int index) { return std::atoi(argv[index]); };
  const Matrix out{nullptr, DType::kF32, argument(1), argument(2), argument(3), argument(4)};
  const bool is_triangle = argument(10);
  const TileScheduler scheduler =
      is_triangle ? TileScheduler::of_triangle(out, argument(5), argument(6), argument(7))
                  : TileScheduler(out, argument(5), argument(6), argument(7));
  // A walk too long to print is sampled, its last tile included.
  const int stride = scheduler.count() / 20000 + 1;
  for (int index = (scheduler.count() - 1) % stride; index < scheduler.count(); index += stride) {
    const TileOrigin tile =
        is_triangle ? scheduler.origin_in_triangle(index) : scheduler.origin(index);
    std::printf("tile %d %d %d %d %d %d\n", index, tile.batch_element, tile.batch.outer,
                tile.batch.inner, tile.row, tile.col);
  }
  for (int split = 0; split < argument(9); ++split) {
    const KRange k_tiles = split_k_tiles(argument(8), Divisor(argument(9)), split);
    std::printf("k_tiles %d %d\n", k_tiles.begin, k_tiles.end);
  }
}
