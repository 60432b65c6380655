// bf16 times 4- or 8-bit weights, which are read once, as stored, and decoded in registers.
//
// The weights take mma's side of 16 rows, so a warp computes a part of the tile's transpose. The
// order of a sum is free, as long as both operands agree. So of each 128 of K, a lane takes one
// whole run of each of its rows: one load, and one scale. With few rows, teams of warps share out
// K.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/mma_sm80.hpp>

#include "sm80/weights/loads.cuh"

namespace jaxgemm::weights {

// A Config is one of families.cuh.
template <class Config>
class Mainloop {
  static constexpr int kFragments = Config::kFragments, kStages = Config::kStages;
  using A = typename Config::A;
  using B = typename Config::B;

 public:
  using Sums = float[kFragments][Config::kRows / 2];

  // Starts the first loads. The warp has the rows of B from `down` on.
  JAXGEMM_DEVICE Mainloop(const Params& params, const Tile& tile, int team, int down)
      : a_(params.a, tile.batch, tile.row, tile.row_end),
        b_(params.b, tile.batch, tile.col, params.b.rows),
        scales_(params, tile.batch, tile.col + down + lane_index() / 4),
        scale_type_(params.scales.dtype),
        steps_(ceil_div(tile.steps.size(), Config::kStep)),
        run_(4 * team + lane_index() % 4),
        row_(down + lane_index() / 4) {
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) copy(step, step);
  }

  template <class Run>
  JAXGEMM_DEVICE void multiply(Sums& sums) {
    RunScales next[2 * kFragments] = {};
    scales_.template fetch<Run>(run_ * kRun, next);
#pragma unroll 1
    for (int step = 0, slot = 0, spare = kStages - 1; step < steps_; ++step) {
      Run runs[2 * kFragments];
      bool is_general = false;
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) is_general |= runs[i].start(next[i], scale_type_);
      if constexpr (Run::kHasTwoWays) is_general = __any_sync(kAllLanes, is_general);
      // After the barrier, these loads would queue behind the copies for a later step.
      scales_.template fetch<Run>((step + 1) * Config::kStep + run_ * kRun, next);
      cutlass::arch::cp_async_wait<kStages - 2>();
      __syncthreads();
      const auto copy_ahead = [&] { copy(step + kStages - 1, spare); };
      is_general ? multiply_stage<true>(stage(slot), runs, sums, copy_ahead)
                 : multiply_stage<false>(stage(slot), runs, sums, copy_ahead);
      spare = slot;
      slot = slot + 1 == kStages ? 0 : slot + 1;
    }
#pragma unroll
    for (auto& fragment : sums) {
#pragma unroll
      for (float& sum : fragment) sum *= Run::kUnit;
    }
  }

 private:
  static JAXGEMM_DEVICE uint4* stage(int slot) {
    return reinterpret_cast<uint4*>(sm80::shared_memory()) + slot * (A::kUnits + B::kUnits);
  }

  JAXGEMM_DEVICE void copy(int step, int slot) {
    b_.copy_step(stage(slot) + A::kUnits, step < steps_);
    a_.copy_step(stage(slot), step < steps_);
    cutlass::arch::cp_async_fence();
  }

  template <bool kGeneral, class Run, class F>
  JAXGEMM_DEVICE void multiply_stage(const uint4* stage, Run (&runs)[2 * kFragments], Sums& sums,
                                     F&& copy_ahead) const {
    uint32_t codes[2 * kFragments][Config::kBits];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
#pragma unroll
      for (int unit = 0; unit < Config::kBits / 4; ++unit) {
        const uint4 four = B::read(stage + A::kUnits, row_, 8 * i, run_, unit);
        memcpy(&codes[i][4 * unit], &four, sizeof(four));
      }
      runs[i].see(codes[i]);
    }
#pragma unroll
    for (int piece = 0; piece < kRun / 8; ++piece) {
      uint32_t pairs[2 * kFragments][4];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        runs[i].template decode<kGeneral>(codes[i], piece, pairs[i]);
#pragma unroll
      for (int row = 0; row < Config::kRows; row += 8) {
        const uint4 x = A::read(stage, lane_index() / 4, row, run_, piece);
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) {
          const int fragment = i % kFragments, half = i / kFragments;
          const uint32_t *upper = pairs[2 * fragment] + 2 * half,
                         *lower = pairs[2 * fragment + 1] + 2 * half;
          float* s = &sums[fragment][row / 2];
          cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(s[0], s[1], s[2], s[3], upper[0], lower[0],
                                                    upper[1], lower[1], half ? x.z : x.x,
                                                    half ? x.w : x.y, s[0], s[1], s[2], s[3]);
        }
      }
      if (piece == 0) copy_ahead();
    }
  }

  A a_;
  B b_;
  const RowScales<2 * kFragments> scales_;
  const DType scale_type_;
  const int steps_, run_, row_;
};

template <bool kInterleaved, class Mainloop>
JAXGEMM_DEVICE void multiply_nibbles(const Params& params, Mainloop& mainloop,
                                     typename Mainloop::Sums& sums) {
  if (params.b.dtype == DType::kI4)
    return mainloop.template multiply<IntegerRun<4, kInterleaved>>(sums);
  params.scales.dtype == DType::kE8M0
      ? mainloop.template multiply<Fp4Run<false, kInterleaved>>(sums)
      : mainloop.template multiply<Fp4Run<true, kInterleaved>>(sums);
}

template <class Mainloop>
JAXGEMM_DEVICE void multiply_bytes(const Params& params, Mainloop& mainloop,
                                   typename Mainloop::Sums& sums) {
  if (params.b.dtype == DType::kI8) return mainloop.template multiply<IntegerRun<8>>(sums);
  params.b.dtype == DType::kE4M3 ? mainloop.template multiply<Fp8Run<DType::kE4M3>>(sums)
                                 : mainloop.template multiply<Fp8Run<DType::kE5M2>>(sums);
}

// Leaves the totals with the first team, which adds the others' in order.
template <class Config, int kFragments, int kCount>
JAXGEMM_DEVICE void sum_teams(float (&sums)[kFragments][kCount], int team) {
  constexpr int kTeamThreads = Config::kThreads / Config::kTeams;
  float* const first = reinterpret_cast<float*>(sm80::shared_memory()) + threadIdx.x;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kFragments * kCount; ++i)
      visit(sums[i / kCount][i % kCount], first + i * Config::kThreads);
  };
  __syncthreads();
  if (team > 0) each([](float sum, float* own) { *own = sum; });
  __syncthreads();
#pragma unroll
  for (int other = 1; other < Config::kTeams; ++other) {
    if (team == 0) each([&](float& sum, const float* own) { sum += own[other * kTeamThreads]; });
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kTeamWarps = Config::kThreads / kWarpSize / Config::kTeams;
  Tile tile;
  if (!sm80::place(params, tile)) return;
  const int warp = warp_index(), team = warp / kTeamWarps;
  const int down = warp % kTeamWarps * Config::kFragments * kFragmentRows;
  const Output& output = params.output;  // Transposed.
  const FragmentPlace place{tile.batch, tile.col + down, tile.row, output.out.rows, tile.row_end};

  typename Mainloop<Config>::Sums sums = {};
  if (!tile.blank) {
    Mainloop<Config> mainloop(params, tile, team, down);
    RowScales<1>::prefetch<Config::kCols, Config::kThreads>(params, tile);
    if constexpr (Config::kBits == 4) {
      params.interleaved ? multiply_nibbles<true>(params, mainloop, sums)
                         : multiply_nibbles<false>(params, mainloop, sums);
    } else {
      multiply_bytes(params, mainloop, sums);
    }
    if constexpr (Config::kTeams > 1) sum_teams<Config>(sums, team);
  }
  if (team > 0) return;
  sm80::for_each_fragment(sums, Config::kFragments, place,
                          [&](auto& fragment, const FragmentPlace& at) {
                            if (!tile.blank) fuse(fragment, output, at);
                            store_fragment(fragment, output.out, at);
                          });
}

}  // namespace jaxgemm::weights
