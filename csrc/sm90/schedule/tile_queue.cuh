// Passes tiles from the producer to the consumers, which would otherwise work each one out while
// the tensor cores wait. They read it from shared memory, so it takes no registers from the
// mainloop.
#pragma once

#include "sm90/schedule/tile_walk.cuh"

namespace jaxgemm::sm90 {

template <class Mainloop>
class TileQueue {
  using Entry = std::conditional_t<Mainloop::kIsStreamK, SharedTile, Tile>;

 public:
  static JAXGEMM_DEVICE void init() {
#pragma unroll
    for (auto& barrier : entries().ready) barrier.init(1);
  }

  // The caller is a warp that loads every k-tile, and so cannot get further ahead of the consumers
  // than the stages allow.
  JAXGEMM_DEVICE void push(const Entry& tile) {
    if (cute::elect_one_sync()) {
      entries().tiles[cursor_.index] = tile;
      entries().ready[cursor_.index].arrive();
    }
    __syncwarp();
    cursor_.advance(kSize);
  }

  JAXGEMM_DEVICE void close() { push({}); }

  // Every consumer warp calls this. After the last tile comes one with an empty range of K.
  JAXGEMM_DEVICE const Tile& pop() {
    const int index = cursor_.index;
    entries().ready[index].wait(cursor_.phase);
    cursor_.advance(kSize);
    return entries().tiles[index];
  }

 private:
  // The queue holds a tile for each stage, one for the producer, and two that consumers have yet to
  // store.
  static constexpr int kSize = kMaxStages + 3;

  struct Entries {
    cutlass::arch::ClusterBarrier ready[kSize];
    Entry tiles[kSize];
  };
  static_assert(sizeof(Barriers) + sizeof(Entries) <= kHeaderBytes);

  static JAXGEMM_DEVICE Entries& entries() { return *reinterpret_cast<Entries*>(&barriers() + 1); }

  RingCursor cursor_;
};

}  // namespace jaxgemm::sm90
