// Stream-K: the clusters that the last wave would leave idle take over parts of its tiles' K. It is
// plain C++, so that host tests can walk it.
//
// Each of those tiles has an owner, which sums the start of its K. The helpers sum the tails. Where
// they are fewer than the tails, each streams through several, and the tails are that much shorter.
// So all owners, and all helpers, are at the same place along K at the same time, and share their
// operands in L2. Equal runs of k-tiles that cross from one tile into the next would lose that.
#pragma once

#include <algorithm>

#include "product/tile_scheduler.h"

namespace jaxgemm::sm90 {

// The parts of a shared tile are numbered along K. They are added up as a binary tree, and each
// addition has a slot of the workspace. There are fewer slots than clusters.
struct TilePart {
  int16_t first_slot, index;

  // In the tree's level that joins runs of `span` parts, the second run starts with this part. If
  // the tile has no such part, the first run passes that level alone.
  JAXGEMM_HOST_DEVICE int second_run(int span) const { return (index | span) & -span; }
  JAXGEMM_HOST_DEVICE int slot(int span) const { return first_slot + second_run(span) - 1; }
};

// A range of one tile's k-tiles.
struct Segment {
  int tile;
  KRange k_range;
  TilePart part;
};

class StreamK {
 public:
  static constexpr int kMaxParts = 8, kMaxClusters = 1 << 12;

  StreamK() = default;

  // A tile gets at most `parts` parts. jaxgemm/_cuda/families/stream_k.py prices this division.
  StreamK(int tiles, int k_tiles, int clusters, int parts)
      : first_shared_(tiles), k_tiles_(k_tiles) {
    const int owners = tiles % clusters;
    if (owners == 0 || parts == 1) return;
    parts = std::min(parts, std::max(clusters / owners, 2));
    const int tails = owners * (parts - 1), turns = ceil_div(tails, clusters - owners);
    tail_ = (k_tiles - (turns - 1) * kHandOverKTiles - kLeadKTiles) / (turns + parts - 1);
    if (tail_ <= 0) return;
    first_shared_ = tiles - owners;
    parts_ = parts;
    owners_ = Divisor(owners);
    helpers_ = ceil_div(tails, turns);
    clusters_ = first_shared_ > 0 ? clusters : owners + helpers_;
  }

  // This is the number to launch, if any tile is shared.
  int clusters() const { return clusters_; }

  // The tiles before this one are computed whole, a wave at a time.
  JAXGEMM_HOST_DEVICE int first_shared() const { return first_shared_; }
  JAXGEMM_HOST_DEVICE int parts() const { return parts_; }

  // Returns what a cluster does in that turn after its whole tiles. It is empty after the last.
  JAXGEMM_HOST_DEVICE Segment segment(int cluster, int turn) const {
    const int owners = owners_.value();
    const bool works = cluster < owners ? turn == 0 : cluster < owners + helpers_;
    const auto [part, tile] = owners_.divide(cluster + turn * helpers_);
    if (!works || part >= parts_ || parts_ == 1) return {};
    const int end = k_tiles_ - (parts_ - 1 - part) * tail_;
    return {first_shared_ + tile,
            {part == 0 ? 0 : end - tail_, end},
            {static_cast<int16_t>(tile * (parts_ - 1)), static_cast<int16_t>(part)}};
  }

 private:
  // Writing a partial sum takes as long as this many k-tiles.
  static constexpr int kHandOverKTiles = 3;
  // A helper ends this many ahead of the owner, which then finds the last partial sum ready.
  static constexpr int kLeadKTiles = 4;

  int first_shared_ = 0, clusters_ = 0, k_tiles_ = 0;
  int parts_ = 1, helpers_ = 0, tail_ = 0;
  Divisor owners_;
};

}  // namespace jaxgemm::sm90
