// The mainloop behind each family of the kernel table.
#pragma once

#include "sm90/gemm_kernel.cuh"
#include "sm90/load/feed_integers.cuh"
#include "sm90/load/feed_skewed.cuh"
#include "sm90/load/feed_tf32.cuh"
#include "sm90/load/feed_weights.cuh"
#include "sm90/mainloop/coarse.cuh"
#include "sm90/mainloop/gathering_fp8.cuh"
#include "sm90/mainloop/half.cuh"
#include "sm90/mainloop/pingpong.cuh"
#include "sm90/mainloop/promoted.cuh"
#include "sm90/mainloop/register.cuh"
#include "sm90/mainloop/shifted.cuh"
#include "sm90/mainloop/split.cuh"
#include "sm90/mainloop/widened.cuh"
#include "sm90/store/exponentials.cuh"
#include "sm90/store/mirror_copier.cuh"
#include "sm90/store/paced.cuh"
#include "sm90/store/permuting.cuh"
#include "sm90/store/quantized_derivatives.cuh"
#include "sm90/store/residual.cuh"
#include "sm90/store/stream_k.cuh"
#include "sm90/store/transposing.cuh"

namespace jaxgemm::sm90::family {

template <int kRows, int kCols>
using half = HalfMainloop<TileShape<kRows, kCols>>;

template <int kRows, int kCols>
using half_swapped = HalfMainloop<TileShape<kRows, kCols, /*kSwapsOperands=*/true>>;

template <int kRows, int kCols>
using half_streamk = WithStreamK<half<kRows, kCols>>;

template <int kRows, int kCols>
using half_paced = WithPacedStore<half<kRows, kCols>>;

template <int kRows, int kCols>
using pingpong = PingPongMainloop<kRows, kCols>;

template <int kRows, int kCols>
using fp8 = PromotedMainloop<cute::float_e4m3_t, Scaling::kNone, kRows, kCols>;

template <int kRows, int kCols>
using fp8_block = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols>;

template <int kRows, int kCols>
using fp8_rows = PromotedMainloop<cute::float_e4m3_t, Scaling::kPerColumn, kRows, kCols>;

template <int kRows, int kCols>
using bf16_rows = PromotedMainloop<cute::bfloat16_t, Scaling::kPerColumn, kRows, kCols>;

template <int kRows, int kCols>
using tf32 = RegisterMainloop<Tf32Feed, kRows, kCols>;

template <int kRows, int kCols>
using one_part = Guarded<half<kRows, kCols>, 1>;

template <int kRows, int kCols>
using two_parts = Guarded<TwoPartMainloop<kRows, kCols>, 2>;

template <int kRows, int kCols>
using half_mirroring = MirroringByCopiers<half<kRows, kCols>>;

template <int kRows, int kCols>
using tf32_mirroring = Mirroring<tf32<kRows, kCols>>;

template <int kRows, int kCols>
using one_part_mirroring = Mirroring<one_part<kRows, kCols>>;

template <int kRows, int kCols>
using two_parts_mirroring = Mirroring<two_parts<kRows, kCols>>;

template <int kRows, int kCols>
using half_skewed = RegisterMainloop<SkewedFeed<2>, kRows, kCols>;

template <int kRows, int kCols>
using tf32_skewed = RegisterMainloop<SkewedFeed<4>, kRows, kCols>;

// With few rows, decoding sets the pace. Four consumer warpgroups then hide each other's latencies,
// and 4-bit weights take a k-tile twice as long, which halves its overhead.
constexpr int weight_tile_k(int bits, int rows) { return bits == 4 && rows <= 32 ? 256 : 128; }
constexpr int weight_slices(int bits, int rows, int cols) {
  return rows <= 4 * bits ? 256 / cols : 1;
}

template <int kBits, int kRows, int kCols, class Rows = PlainRows>
using weights = RegisterMainloop<WeightFeed<kBits, weight_tile_k(kBits, kRows), Rows>, kRows, kCols,
                                 weight_slices(kBits, kRows, kCols)>;

template <int kBits, int kRows, int kCols, class Rows = PlainRows>
using integers = RegisterMainloop<IntegerFeed<kBits, kCols, weight_tile_k(kBits, kRows), Rows>,
                                  kRows, kCols, weight_slices(kBits, kRows, kCols)>;

template <int kRows, int kCols, class Rows = PlainRows>
using widened = WidenedMainloop<WideningFeed<kCols, Rows>, kRows, kCols>;

template <int kRows, int kCols, class Rows = PlainRows>
using shifted = ShiftedMainloop<ShiftingFeed<Rows>, /*kScaled=*/true, kRows, kCols>;

// A taller tile has shared memory for only two slices.
template <int kRows, int kCols, class Rows = PlainRows>
using coarse =
    CoarseMainloop<Rows, weight_tile_k(4, kRows), kRows, kCols, kRows <= 16 ? 256 / kCols : 2>;

template <int kRows, int kCols>
using weights4 = weights<4, kRows, kCols>;

template <int kRows, int kCols>
using weights8 = weights<8, kRows, kCols>;

template <int kRows, int kCols>
using integers4 = integers<4, kRows, kCols>;

template <int kRows, int kCols>
using coarse_integers4 = coarse<kRows, kCols>;

template <int kRows, int kCols>
using integers8 = integers<8, kRows, kCols>;

template <int kRows, int kCols>
using fp8_weights4 = shifted<kRows, kCols>;

template <int kRows, int kCols>
using fp8_row_weights4 = ShiftedMainloop<ShiftingFeed<>, /*kScaled=*/false, kRows, kCols>;

template <int kRows, int kCols>
using fp8_integers4 = widened<kRows, kCols>;

template <int kRows, int kCols>
using fp8_block_transposing = Transposing<fp8_block<kRows, kCols>>;

template <int kRows, int kCols>
using pingpong_permuting = Permuting<pingpong<kRows, kCols>>;

template <int kRows, int kCols>
using half_residual = WithResidual<half<kRows, kCols>>;

template <int kRows, int kCols>
using fp8_block_residual = WithResidual<fp8_block<kRows, kCols>>;

template <int kRows, int kCols>
using half_keeping = WithStep<half<kRows, kCols>, LayerStep::Kind::kSavePreActivation>;

template <int kRows, int kCols>
using half_exponentiating = WithExponentials<half<kRows, kCols>>;

template <int kRows, int kCols>
using pingpong_exponentiating = WithExponentials<pingpong<kRows, kCols>>;

template <int kRows, int kCols>
using fp8_block_exponentiating = WithExponentials<fp8_block<kRows, kCols>>;

template <int kRows, int kCols>
using half_sloping =
    WithStep<half<kRows, kCols>, LayerStep::Kind::kGateDerivative, /*kUnderNextTile=*/true>;

template <int kRows, int kCols>
using half_activating =
    WithStep<half<kRows, kCols>, LayerStep::Kind::kActivation, /*kUnderNextTile=*/true>;

template <int kRows, int kCols>
using half_differentiating =
    WithStep<half<kRows, kCols>, LayerStep::Kind::kActivationDerivative, /*kUnderNextTile=*/true>;

template <int kRows, int kCols>
using fp8_block_activating = WithStep<fp8_block<kRows, kCols>, LayerStep::Kind::kActivation>;

template <int kRows, int kCols>
using fp8_block_differentiating = WithQuantizedDerivatives<fp8_block<kRows, kCols>>;

// A gated tile's width counts the columns of both weights.
template <class Mainloop>
using gated = WithStep<Mainloop, LayerStep::Kind::kGate>;

template <int kRows, int kCols>
using half_gated = WithStep<half<kRows, kCols>, LayerStep::Kind::kGate, /*kUnderNextTile=*/true>;

template <int kRows, int kCols>
using fp8_block_gated = gated<
    PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols, LayerStep::Kind::kGate>>;

template <int kRows, int kCols>
using weights4_gated = gated<weights<4, kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using weights8_gated = gated<weights<8, kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using integers4_gated = gated<integers<4, kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using coarse_integers4_gated = gated<coarse<kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using integers8_gated = gated<integers<8, kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using fp8_weights4_gated = gated<shifted<kRows, kCols, GatedRows<kCols / 2>>>;

template <int kRows, int kCols>
using fp8_integers4_gated = gated<widened<kRows, kCols, GatedRows<kCols / 2>>>;

// The families from here on serve a layer of experts.
template <int kRows, int kCols>
using half_gathering = HalfMainloop<TileShape<kRows, kCols>, Gather::Side::kA>;

template <int kRows, int kCols>
using half_b_gathering = HalfMainloop<TileShape<kRows, kCols>, Gather::Side::kB>;

template <int kRows, int kCols>
using half_gathering_gated =
    WithStep<half_gathering<kRows, kCols>, LayerStep::Kind::kGate, /*kUnderNextTile=*/true>;

template <int kRows, int kCols>
using half_gathering_sloping =
    WithStep<half_gathering<kRows, kCols>, LayerStep::Kind::kGateDerivative,
             /*kUnderNextTile=*/true, /*kTakesScores=*/true>;

template <int kRows, int kCols>
using fp8_block_gathering = GatheringFp8Mainloop<kRows, kCols>;

template <int kRows, int kCols>
using fp8_block_gated_gathering = gated<GatheringFp8Mainloop<kRows, kCols, LayerStep::Kind::kGate>>;

template <int kRows, int kCols>
using half_scored_sloping = WithStep<half<kRows, kCols>, LayerStep::Kind::kGateDerivative,
                                     /*kUnderNextTile=*/true, /*kTakesScores=*/true>;

template <int kRows, int kCols>
using half_paired = Paired<half<kRows, kCols>>;

template <int kRows, int kCols>
using fp8_block_paired = Paired<
    PromotedMainloop<cute::float_e4m3_t, Scaling::kPerBlock, kRows, kCols, LayerStep::Kind::kPair>>;

}  // namespace jaxgemm::sm90::family
