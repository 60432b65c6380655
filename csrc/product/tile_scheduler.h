// Decides which tile a block computes next. It is plain C++, so that host tests can walk it.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/matrix.h"

namespace jaxgemm {

struct TileOrigin {
  int batch_element;  // This is the position in the flattened batch.
  BatchIndex batch;
  int row, col;
};

// Numbers the tiles of a batch of results, where a tile is what one cluster computes.
//
// Tiles go down a band of `band` tile rows before they move right, so that those in flight
// together form a compact rectangle and share their operands in L2. Every other band runs right to
// left, and so starts on the columns of B that the last one left in L2.
class TileScheduler {
 public:
  TileScheduler() = default;

  TileScheduler(const Matrix& out, int tile_rows, int tile_cols, int band, int row_groups = 0)
      : tile_cols_(tile_cols), across_(ceil_div(out.cols, tile_cols)), tile_rows_(tile_rows) {
    const int down = static_cast<int>(most_rows_of_tiles(out, tile_rows, row_groups));
    band = std::min(band, down);
    count_ = static_cast<int>(count(out, tile_rows, tile_cols, row_groups));
    full_bands_ = down / band;
    inner_batch_ = Divisor(out.inner);
    tiles_per_matrix_ = Divisor(down * across_);
    tiles_per_band_ = Divisor(band * across_);
    band_height_ = Divisor(band);
    last_band_height_ = Divisor(std::max(down % band, 1));
  }

  // Covers only the lower triangle of square results, in squares of a tile's longer side. The
  // shorter side must divide that one. Walk it with `origin_in_triangle`.
  static TileScheduler of_triangle(const Matrix& out, int tile_rows, int tile_cols, int band) {
    const int side = std::max(tile_rows, tile_cols);
    TileScheduler scheduler(out, tile_rows, tile_cols, band);
    scheduler.count_ = static_cast<int>(count_in_triangle(out, tile_rows, tile_cols));
    scheduler.tiles_per_matrix_ = Divisor(static_cast<int>(scheduler.count_ / out.batch_size()));
    scheduler.across_ = ceil_div(out.cols, side);
    scheduler.band_height_ = Divisor(ceil_div(band, side / tile_rows));
    return scheduler;
  }

  static int64_t count_in_triangle(const Matrix& out, int tile_rows, int tile_cols) {
    const int side = std::max(tile_rows, tile_cols);
    const int64_t across = ceil_div(out.cols, side);
    return out.batch_size() * (across * (across + 1) / 2) * (side / tile_rows) * (side / tile_cols);
  }

  // The end of each group can start one more row of tiles.
  static int64_t most_rows_of_tiles(const Matrix& out, int tile_rows, int row_groups) {
    return std::min<int64_t>(int64_t{ceil_div(out.rows, tile_rows)} + row_groups, out.rows);
  }

  // With groups of rows, this is only an upper bound.
  static int64_t count(const Matrix& out, int tile_rows, int tile_cols, int row_groups) {
    return out.batch_size() * most_rows_of_tiles(out, tile_rows, row_groups) *
           ceil_div(out.cols, tile_cols);
  }

  JAXGEMM_HOST_DEVICE int count() const { return count_; }
  JAXGEMM_HOST_DEVICE int tile_rows() const { return tile_rows_.value(); }

  JAXGEMM_HOST_DEVICE TileOrigin origin(int index) const {
    const auto [batch_element, in_matrix] = tiles_per_matrix_.divide(index);
    const auto [outer, inner] = inner_batch_.divide(batch_element);
    const auto [band, in_band] = tiles_per_band_.divide(in_matrix);
    const auto [columns_done, down] =
        band < full_bands_ ? band_height_.divide(in_band) : last_band_height_.divide(in_band);
    const int across = band % 2 == 0 ? columns_done : across_ - 1 - columns_done;
    return {batch_element,
            {outer, inner},
            (band * band_height_.value() + down) * tile_rows(),
            across * tile_cols_};
  }

  // A band is a rectangle, walked as in `origin`, and then a small triangle, walked row by row. A
  // square at the edge of the result may have tiles that lie wholly outside it.
  JAXGEMM_HOST_DEVICE TileOrigin origin_in_triangle(int index) const {
    const auto [batch_element, in_matrix] = tiles_per_matrix_.divide(index);
    const auto [outer, inner] = inner_batch_.divide(batch_element);
    const bool is_tall = tile_rows() > tile_cols_;
    const uint32_t side = is_tall ? tile_rows() : tile_cols_;
    const uint32_t part_size = is_tall ? tile_cols_ : tile_rows(), parts = side / part_size;
    const uint32_t square = in_matrix / parts, offset = (in_matrix - square * parts) * part_size;

    const uint32_t top = band_height_.divide(row_in_triangle(square)).quotient * band_height();
    const uint32_t height = across_ - top < band_height() ? across_ - top : band_height();
    const uint32_t in_band = square - triangular(top), in_corner = in_band - top * height;
    const bool is_in_corner = in_band >= top * height;
    const uint32_t down = is_in_corner ? row_in_triangle(in_corner) : in_band % height;
    const uint32_t across = is_in_corner ? top + in_corner - triangular(down) : in_band / height;
    return {batch_element,
            {outer, inner},
            static_cast<int>((top + down) * side + (is_tall ? 0 : offset)),
            static_cast<int>(across * side + (is_tall ? offset : 0))};
  }

  template <bool kTriangle>
  JAXGEMM_HOST_DEVICE TileOrigin origin(int index) const {
    return kTriangle ? origin_in_triangle(index) : origin(index);
  }

  JAXGEMM_HOST_DEVICE int index_in_matrix(int index) const {
    return tiles_per_matrix_.divide(index).remainder;
  }

  JAXGEMM_HOST_DEVICE bool is_in_last_matrix(int index) const {
    return index >= count_ - tiles_per_matrix_.value();
  }

  JAXGEMM_HOST_DEVICE int tiles_in(int rows) const { return rows_of_tiles(rows) * across_; }

  // Walks the rows [begin, end) in the same order. The host cannot prepare divisors for those.
  JAXGEMM_HOST_DEVICE void place_in_group(int index, int begin, int end, TileOrigin& tile) const {
    const auto [band, in_band] = tiles_per_band_.divide(index);
    const int above = band * band_height_.value(), left = rows_of_tiles(end - begin) - above;
    const uint32_t height = left < band_height_.value() ? left : band_height_.value();
    const int columns_done = in_band / height;
    tile.row = begin + (above + in_band - columns_done * height) * tile_rows();
    tile.col = (band % 2 == 0 ? columns_done : across_ - 1 - columns_done) * tile_cols_;
  }

 private:
  // So many squares lie above that row of a triangle.
  static JAXGEMM_HOST_DEVICE uint32_t triangular(uint32_t row) { return row * (row + 1) / 2; }

  // The root is the row or the next one, whichever way it is rounded.
  static JAXGEMM_HOST_DEVICE uint32_t row_in_triangle(uint32_t square) {
    const auto root = static_cast<uint32_t>(sqrtf(2.0f * static_cast<float>(square) + 0.25f));
    return root - (triangular(root) > square);
  }

  JAXGEMM_HOST_DEVICE uint32_t band_height() const { return band_height_.value(); }

  JAXGEMM_HOST_DEVICE int rows_of_tiles(int rows) const {
    return tile_rows_.divide(rows + tile_rows() - 1).quotient;
  }

  int tile_cols_ = 0, across_ = 0, count_ = 0, full_bands_ = 0;
  Divisor tile_rows_, inner_batch_, tiles_per_matrix_, tiles_per_band_, band_height_,
      last_band_height_;
};

// A range of K. A k-tile is the part of K that one iteration of a mainloop takes. Hopper's kernel
// counts this range in k-tiles, and the portable ones in elements.
struct KRange {
  int begin, end;

  JAXGEMM_HOST_DEVICE int size() const { return end - begin; }
};

JAXGEMM_HOST_DEVICE KRange split_k_tiles(int k_tiles, const Divisor& splits, int split) {
  return {splits.divide(k_tiles * split).quotient, splits.divide(k_tiles * (split + 1)).quotient};
}

}  // namespace jaxgemm
