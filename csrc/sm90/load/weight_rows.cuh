// Where a thread finds its two rows of quantized weights in a stage.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "formats/elements.cuh"
#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

// A 16-bit wgmma takes 16 elements of K. From a thread it wants pairs of neighbours, in an upper
// row and a lower one. In each run of 32 elements, a pair starts at 8 * pair + 2 * (lane % 4).
//
// A Part is what a thread gives the wgmmas of one part of a k-tile. Each run takes two wgmmas.
template <int kMmas>
using Part = uint32_t[kMmas][4];

template <int kMmas>
JAXGEMM_DEVICE uint32_t& pair_register(Part<kMmas>& registers, int run, int pair, int lower) {
  return registers[2 * run + pair / 2][pair % 2 * 2 + lower];
}

// The stage holds the rows in the order of the matrix.
struct PlainRows {
  static constexpr int kLower = 8;  // A thread's lower row is this far below its upper one.

  // Returns the stage's first row of the fragment that starts at `down`.
  static JAXGEMM_DEVICE int first(int down) { return down; }

  // Returns how far a stage's row lies from the tile's first, in its own matrix.
  static JAXGEMM_DEVICE int in_matrix(int row) { return row; }

  // These give the array that has the scales of a stage's row, and their offset in it, in bytes.
  // Rows past the edge use the last row's scales.
  static JAXGEMM_DEVICE const void* start(const ScaleParams& b, int) { return b.scales.data; }

  static JAXGEMM_DEVICE int64_t offset(const ScaleParams& b, const Params& params, const Tile& tile,
                                       int row) {
    return b.scales.offset(tile.batch, min(tile.col + row, params.cols - 1) >> b.row_shift) *
           b.element_bytes;
  }
};

// The stage has kHalf rows of a gate's weight, and then the same rows of the up projection. A
// thread's upper row is the gate's, so that it holds both pre-activations of each hidden element.
template <int kHalf>
struct GatedRows {
  static constexpr int kLower = kHalf;

  static JAXGEMM_DEVICE int first(int down) { return down / 2; }

  static JAXGEMM_DEVICE int in_matrix(int row) { return row < kHalf ? row : row - kHalf; }

  static JAXGEMM_DEVICE const void* start(const ScaleParams& b, int row) {
    return row < kHalf ? b.of_gate : b.scales.data;
  }

  static JAXGEMM_DEVICE int64_t offset(const ScaleParams& b, const Params& params, const Tile& tile,
                                       int row) {
    return PlainRows::offset(b, params, tile, in_matrix(row));
  }
};

// Reads a stage's 4-bit codes, in which a run of 32 takes 16 bytes.
template <class Rows, int kTileK>
class NibbleRows {
 public:
  static constexpr int kRuns = kTileK / 32;

  // This is for a thread that reads each of its runs from `byte` on.
  JAXGEMM_DEVICE NibbleRows(int down, int byte)
      : first_(run_offset(Rows::first(down) + lane_index() / 4, 0) + byte) {}

  // This is for a warp that reads with `load_words`.
  JAXGEMM_DEVICE explicit NibbleRows(int down)
      : first_(
            run_offset(Rows::first(down) + lane_index() % 8 + lane_index() / 8 % 2 * Rows::kLower,
                       lane_index() / 16)) {}

  JAXGEMM_DEVICE void start_k_tile(const uint8_t* stage) { stage_ = stage; }

  template <class T>
  JAXGEMM_DEVICE T read(int run, int lower, int byte = 0) const {
    return *reinterpret_cast<const T*>(run_of(run) + lower * Rows::kLower * kRowBytes + byte);
  }

  JAXGEMM_DEVICE uint4 read_whole(int run, int lower) const {
    return *reinterpret_cast<const uint4*>(stage_ + (first_ / 16 ^ run) * 16 +
                                           lower * Rows::kLower * kRowBytes);
  }

  // `prepare` has gathered a thread's eight codes of a run in one word. The words of the upper and
  // the lower row alternate.
  JAXGEMM_DEVICE void load_words(uint32_t (&words)[2 * kRuns]) const {
#pragma unroll
    for (int i = 0; i < kRuns / 2; ++i) {
      uint32_t* w = words + 4 * i;
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(run_of(2 * i)), w[0],
                                    w[1], w[2], w[3]);
    }
  }

 private:
  static constexpr int kRowBytes = kTileK / 2;

  // The swizzle permutes a row's runs by the index of the 128-byte shared-memory row that it lies
  // in.
  static JAXGEMM_DEVICE uint32_t run_offset(uint32_t row, int run) {
    return in_register(row * kRowBytes + (run ^ row * kRowBytes / kSmemRowBytes % kRuns) * 16);
  }

  JAXGEMM_DEVICE const uint8_t* run_of(int run) const { return stage_ + (first_ ^ run * 16); }

  const uint32_t first_;
  const uint8_t* stage_ = nullptr;
};

// Reads a stage's 8-bit codes, for k-tiles of 128.
template <class Rows>
class ByteRows {
 public:
  JAXGEMM_DEVICE explicit ByteRows(int down) : row_(Rows::first(down) + lane_index() / 4) {}

  JAXGEMM_DEVICE void start_k_tile(const uint8_t* stage) {
    stage_ = stage + row_ * kSmemRowBytes + lane_index() % 4 * 2;
  }

  JAXGEMM_DEVICE uint32_t read(int run, int pair, int lower) const {
    const int unit = 2 * run + pair / 2;
    return *reinterpret_cast<const uint16_t*>(stage_ + (unit ^ row_ % 8) * 16 +
                                              lower * Rows::kLower * kSmemRowBytes + pair % 2 * 8);
  }

 private:
  const int row_;
  const uint8_t* stage_ = nullptr;
};

}  // namespace jaxgemm::sm90
