// Two consumers with tiles of their own take turns at the tensor cores. One's whole epilogue,
// however heavy, then runs under the other's mainloop. The price is a smaller tile.
#pragma once

#include "sm90/mainloop/half.cuh"

namespace jaxgemm::sm90 {

template <int kRows, int kCols>
class PingPongMainloop : public HalfMainloop<TileShape<kRows, kCols, false, 1, /*kTileTeams=*/2>> {
 public:
  using Shape = TileShape<kRows, kCols, false, 1, 2>;

  JAXGEMM_DEVICE PingPongMainloop(const Params& params, const BlockRole& role, int warp)
      : PingPongMainloop::HalfMainloop(params, role, warp),
        team_(warp / kWarpsPerGroup),
        phase_(team_ ^ 1) {}

  static JAXGEMM_DEVICE void init_turns() {
    for (auto& turn : barriers().turn) turn.init(kWarpsPerGroup);
  }

  // Passes over a tile of the other team's.
  JAXGEMM_DEVICE void skip(int steps) { this->reader_.skip(steps); }

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums, const Tile&, int steps) {
    // Also keeps this team from mistaking an earlier round of a stage for its own.
    barriers().turn[team_].wait(phase_);
    phase_ ^= 1;
    this->sum_steps(sums, steps, [&] { end_turn(); });
  }

 private:
  // Predicated by hand, as a release is.
  JAXGEMM_DEVICE void end_turn() const {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
            cute::cast_smem_ptr_to_uint(&barriers().turn[team_ ^ 1])),
        "r"(lane_index())
        : "memory");
  }

  const int team_;
  uint32_t phase_;
};

}  // namespace jaxgemm::sm90
