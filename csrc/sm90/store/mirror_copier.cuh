// Lets the producer's idle warps store a symmetric 16-bit result, during the next tile's mainloop.
//
// All SMs finish their tiles together, so a consumer that stored a mirror image itself would wait
// microseconds for L2. Here it only fills the slots, which are laid out as squares of 64 x 64. A
// copier warp has TMA store a square, transposes it in place, and has TMA store it again. Then it
// loads the next tile's part of `c` into the same square.
#pragma once

#include "sm90/store/deferred_steps.cuh"
#include "sm90/store/mirroring.cuh"

namespace jaxgemm::sm90 {

// The squares of one consumer warpgroup, and the two barriers that pass them back and forth.
template <class Shape>
struct Squares {
  static constexpr int kSide = kMmaRows, kBytes = kSide * kSmemRowBytes;
  static constexpr int kCount = Shape::kCols / kSide;
  static_assert(Shape::kPasses == 1 && Shape::kPingPongConsumers == 1);
  enum Barrier { kFree = 8, kFilled = 12 };

  int consumer;

  JAXGEMM_DEVICE uint8_t* at(const Params& params, int index) const {
    return shared_memory() + params.slots_offset + (consumer * kCount + index) * kBytes;
  }

  JAXGEMM_DEVICE void signal(Barrier barrier) const {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier + consumer), "n"(kThreads) : "memory");
  }

  JAXGEMM_DEVICE void await(Barrier barrier) const {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier + consumer), "n"(kThreads) : "memory");
  }

  // A lane passes this address to ldmatrix and stmatrix, for a piece of 16 x 16 of a square.
  static JAXGEMM_DEVICE cute::uint128_t& piece(uint8_t* square, unsigned lane, int down,
                                               int across) {
    return *reinterpret_cast<cute::uint128_t*>(
        square + down * kSlotBytes + swizzled_offset(lane % 16, 32 * across + lane / 16 * 16));
  }

 private:
  static constexpr int kThreads = kGroupSize + kCopierWarps * kWarpSize;
};

// The two copier warps take every other square.
template <class Shape>
class MirrorCopier {
  using Own = Squares<Shape>;
  static constexpr int kFewestSquares = Shape::kConsumers * Own::kCount / kCopierWarps;

 public:
  JAXGEMM_DEVICE MirrorCopier(const Params& params, int warp) : params_(params), warp_(warp) {
    if (warp >= 0 && params.store.copiers_load_c && cute::elect_one_sync()) {
      loaded().init(1);
      cute::tma_store_fence();
    }
    __syncwarp();
  }

  // The producer calls this for each tile, as it does any Copier's.
  JAXGEMM_DEVICE void load_tile(const Tile& tile) {
    if (!params_.store.by_copiers) return;
    finish();
    if (params_.store.copiers_load_c) load_c(tile);
    for_each_consumer([&](Own squares) { squares.signal(Own::kFree); });
    for_each_consumer([&](Own squares) {
      squares.await(Own::kFilled);
      for_each_square(squares, tile, [&](uint8_t* square, int row, int col, bool is_stored) {
        store(square, tile, row, col, is_stored && col < row);
      });
    });
    for_each_consumer([&](Own squares) {
      for_each_square(squares, tile, [&](uint8_t* square, int row, int col, bool is_stored) {
        // Each square commits a group in each round, so this waits for its own first store.
        cute::tma_store_wait<kFewestSquares - 1>();
        __syncwarp();
        if (is_stored) {
          with_constant(row == col, [&](auto on_diagonal) { transpose<on_diagonal>(square); });
        }
        cute::tma_store_fence();
        __syncwarp();
        store(square, tile, col, row, is_stored);
      });
    });
  }

  // Waits until TMA has read all that this warp has stored.
  JAXGEMM_DEVICE void finish() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  // These kernels have no scales, so the barriers of those are spare.
  JAXGEMM_DEVICE auto& loaded() const {
    return reinterpret_cast<cutlass::arch::ClusterTransactionBarrier&>(
        barriers().scales_full[warp_]);
  }

  template <class F>
  JAXGEMM_DEVICE void for_each_consumer(F&& visit) const {
#pragma unroll 1
    for (int i = 0; i < Shape::kConsumers; ++i) visit(Own{i});
  }

  // Calls visit(square, its first row, its first column, whether it is in the lower triangle) for
  // each of this warp's squares.
  template <class F>
  JAXGEMM_DEVICE void for_each_square(Own squares, const Tile& tile, F&& visit) const {
    const int row = tile.row + squares.consumer * Own::kSide;
#pragma unroll 1
    for (int i = (warp_ + squares.consumer) % 2; i < Own::kCount; i += kCopierWarps) {
      const int col = tile.col + i * Own::kSide;
      visit(squares.at(params_, i), row, col, col <= row && row < params_.rows);
    }
  }

  JAXGEMM_DEVICE void store(const uint8_t* square, const Tile& tile, int row, int col,
                            bool is_stored) const {
    if (cute::elect_one_sync()) {
      if (is_stored) store_box(params_.slot_map, square, {params_.store, tile.batch, col, row});
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  JAXGEMM_DEVICE void load_c(const Tile& tile) {
    if (cute::elect_one_sync()) {
      for_each_consumer([&](Own squares) {
        for_each_square(squares, tile, [&](uint8_t* square, int row, int col, bool is_stored) {
          if (!is_stored) return;
          const StoreTarget at(params_.store, tile.batch, col, row);
          loaded().expect_transaction(Own::kBytes);
          cute::SM90_TMA_LOAD_4D::copy(&params_.c_map, reinterpret_cast<uint64_t*>(&loaded()),
                                       l2_hint(/*streams=*/false), square, col, row, at.inner,
                                       at.outer);
        });
      });
      loaded().arrive();
    }
    __syncwarp();
    loaded().wait(phase_);
    phase_ ^= 1;
  }

  // A piece is four quarters of 8 x 8, down and then across.
  struct Piece {
    uint32_t quarters[4];

    static JAXGEMM_DEVICE Piece transposed(const cute::uint128_t& source) {
      Piece piece;
      auto& q = piece.quarters;
      cute::SM75_U16x8_LDSM_T::copy(source, q[0], q[2], q[1], q[3]);
      return piece;
    }

    JAXGEMM_DEVICE void store(cute::uint128_t& target) const {
      cute::SM90_U32x4_STSM_N::copy(quarters[0], quarters[1], quarters[2], quarters[3], target);
    }
  };

  // A square on the diagonal keeps its lower triangle, and gets the mirror image of that above it.
  template <bool kOnDiagonal>
  static JAXGEMM_DEVICE void transpose(uint8_t* square) {
    // The compiler would otherwise hold every address for the whole kernel, in too few registers.
    const unsigned lane = opaque(int64_t{lane_index()});
#pragma unroll
    for (int i = 0; i < Own::kSide / kWarpRows; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        auto &lower = Own::piece(square, lane, i, j), &upper = Own::piece(square, lane, j, i);
        Piece image = Piece::transposed(lower), other;
        if (kOnDiagonal && i == j) keep_lower_triangle(lower, lane, image);
        if (!kOnDiagonal && i != j) other = Piece::transposed(upper);
        __syncwarp();
        image.store(upper);
        if (!kOnDiagonal && i != j) other.store(lower);
      }
    }
  }

  static JAXGEMM_DEVICE void keep_lower_triangle(const cute::uint128_t& source, unsigned lane,
                                                 Piece& image) {
    uint32_t own[4];
    cute::SM75_U32x4_LDSM_N::copy(source, own[0], own[1], own[2], own[3]);
    const int below = lane / 4 - lane % 4 * 2;
    const uint32_t kept = below > 0 ? 0xFFFFFFFF : below == 0 ? 0xFFFF : 0;
    for (int i : {0, 3}) image.quarters[i] = (own[i] & kept) | (image.quarters[i] & ~kept);
    image.quarters[1] = own[1];
  }

  const Params& params_;
  const int warp_;
  int phase_ = 0;
};

template <class Mainloop>
struct MirroringByCopiers : Mirroring<Mainloop> {
  using Mirroring<Mainloop>::Mirroring;
  using Copier = MirrorCopier<typename Mainloop::Shape>;
  static constexpr bool kHasMirrorCopiers = true;
  // The 32 registers that three consumers usually leave are too few for a copier.
  static constexpr int kProducerRegisters =
      Mainloop::kConsumers == 3 ? 56 : Mainloop::kProducerRegisters;
  static_assert(std::is_same_v<typename Mainloop::Copier, NoCopier> && Mainloop::kScaleBytes == 0);

  // Power limits the tensor cores' clock, so all SMs gain where one leaves out work. A consumer
  // does that for the right half of its columns, if they all lie above the diagonal.
  JAXGEMM_DEVICE void multiply(typename Mainloop::Accumulator& accum, const Tile& tile,
                               int k_tiles) {
    constexpr int kHalf = Mainloop::kCols / 2;
    const int row = tile.row + this->down_;
    if (uniform(row < tile.row_end && row + kMmaRows <= tile.col + kHalf)) {
      return this->template sum_k_tiles<true, kHalf>(accum, k_tiles, Idle{});
    }
    Mainloop::multiply(accum, tile, k_tiles);
  }
};

// What the copiers cannot take, such as float32 or a split K, leaves as in any mirroring kernel.
template <class Shape>
class MirrorCopiersEpilogue : public Epilogue<Shape> {
  using Own = Squares<Shape>;
  using Epilogue<Shape>::params_;

 public:
  using Epilogue<Shape>::Epilogue;

  // Unless the general fusion runs, `store` applies alpha and beta.
  JAXGEMM_DEVICE void prefetch(const Tile& tile) {
    if (params_.fuses) return Epilogue<Shape>::prefetch(tile);
    alpha_ = batch_scalar<float>(params_.output.fusion.alpha, tile.batch);
    beta_ = batch_scalar<float>(params_.output.fusion.beta, tile.batch);
  }

  JAXGEMM_DEVICE void store(typename Shape::Accumulator& accum, const Tile& tile) const {
    if (!params_.store.by_copiers) return Epilogue<Shape>::store(accum, tile);
    const Own squares{this->warp_ / kWarpsPerGroup};
    if (!params_.fuses && params_.output.fusion.alpha) {
      for_each_piece(accum, squares, [&](float* sums, cute::uint128_t&) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] *= alpha_;
      });
    }
    squares.await(Own::kFree);
    with_constant(params_.store.dtype == DType::kF16, [&](auto f16) {
      constexpr DType kType = f16 ? DType::kF16 : DType::kBF16;
      // As in BLAS, a beta of zero ignores NaN in c.
      if (params_.store.copiers_load_c && beta_ != 0) add_c<kType>(accum, squares);
      for_each_piece(accum, squares, [&](const float* s, cute::uint128_t& piece) {
        cute::SM90_U32x4_STSM_N::copy(pack_pair<kType>(s[0], s[1]), pack_pair<kType>(s[2], s[3]),
                                      pack_pair<kType>(s[4], s[5]), pack_pair<kType>(s[6], s[7]),
                                      piece);
      });
    });
    cute::tma_store_fence();
    squares.signal(Own::kFilled);
  }

 private:
  // Calls visit(eight accumulators, their piece of a square) for all of the warp's pieces.
  template <class F>
  JAXGEMM_DEVICE void for_each_piece(typename Shape::Accumulator& accum, Own squares,
                                     F&& visit) const {
    uint8_t* first = squares.at(params_, 0) + this->warp_ % kWarpsPerGroup * kSlotBytes;
#pragma unroll
    for (int i = 0; i < 4 * Own::kCount; ++i) {
      visit(&accum[0][8 * i], Own::piece(first + i / 4 * Own::kBytes, lane_index(), 0, i % 4));
    }
  }

  template <DType kType>
  JAXGEMM_DEVICE void add_c(typename Shape::Accumulator& accum, Own squares) const {
    for_each_piece(accum, squares, [&](float* sums, const cute::uint128_t& piece) {
      uint32_t pairs[4];
      cute::SM75_U32x4_LDSM_N::copy(piece, pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 two = unpack_pair<kType>(pairs[i]);
        sums[2 * i] += beta_ * two.x;
        sums[2 * i + 1] += beta_ * two.y;
      }
    });
    __syncwarp();
  }

  float alpha_ = 1, beta_ = 1;
};

template <class Mainloop>
struct EpilogueFor<MirroringByCopiers<Mainloop>> {
  using Type = MirrorCopiersEpilogue<MirroringByCopiers<Mainloop>>;
};

}  // namespace jaxgemm::sm90
