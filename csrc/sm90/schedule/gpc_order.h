// Gives neighbouring tiles to the clusters of one GPC. It is plain C++, so that host tests can walk
// it.
//
// A GPC is a group of SMs with one path to L2, which is what limits small tiles. When several of
// its SMs ask for the same cache line at about the same time, the line crosses that path only once.
// So an operand that neighbouring tiles share is in effect multicast to the whole GPC.
//
// An idle H100 or H200 of 132 SMs deals clusters of two blocks out in a fixed order. The first four
// go to pairs of SMs that no larger cluster can use. The others go round the eight GPCs, which hold
// 4, 8, 8, 8, 8, 8, 9 and 9 of them. Any other order costs only the gain: each tile still comes
// once.
#pragma once

#include <initializer_list>

#include "common/arithmetic.h"

namespace jaxgemm::sm90 {

class GpcOrder {
 public:
  static constexpr int kSms = 132, kClusterSize = 2;

  // This leaves the clusters in their own order.
  GpcOrder() = default;

  explicit GpcOrder(int clusters) : reorders_(true) {
    int next = 0;
    // The GPCs of equal size come first, so that each gets a whole run of eight tiles.
    for (const int gpc : {1, 2, 3, 4, 5, 6, 7, 0, kSparePairs}) {
      first_[gpc] = static_cast<uint8_t>(next);
      for (int cluster = 0; cluster < clusters; ++cluster) next += seat(cluster).gpc == gpc;
    }
  }

  // Returns the cluster's place in each wave of tiles.
  JAXGEMM_HOST_DEVICE int place(uint32_t cluster) const {
    const Seat own = seat(reorders_ ? cluster : 0);
    return reorders_ ? first_[own.gpc] + own.index : cluster;
  }

 private:
  static constexpr int kSparePairs = 8;

  struct Seat {
    int gpc, index;
  };

  static JAXGEMM_HOST_DEVICE Seat seat(uint32_t cluster) {
    const uint32_t of_eight = cluster - 4, of_seven = cluster - 36;
    const uint32_t gpc = cluster < 4    ? kSparePairs
                         : cluster < 36 ? of_eight % 8
                         : cluster < 64 ? 1 + of_seven % 7
                                        : cluster - 58;
    const uint32_t index = cluster < 4 ? cluster : cluster < 36 ? of_eight / 8 : 4 + of_seven / 7;
    return {static_cast<int>(gpc), static_cast<int>(index)};
  }

  bool reorders_ = false;
  uint8_t first_[kSparePairs + 1] = {};
};

}  // namespace jaxgemm::sm90
