// Asynchronous copies to shared memory, and the ring through which a thread's weights reach it.
#pragma once

#include "unsorted/tile.cuh"

namespace jaxgemm::unsorted {

JAXGEMM_DEVICE uint32_t shared_address(int offset) {
  return __cvta_generic_to_shared(in_shared<char>(offset));
}

// Starts to copy the first `bytes` of a unit, and fills the rest with zeros.
JAXGEMM_DEVICE void copy_unit(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

JAXGEMM_DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A thread reads only what it has copied itself, so a ring needs no barrier. At each step it takes
// two units, which lie `gap` bytes apart, and then advances by `stride` bytes.
class Ring {
 public:
  // Each step takes `slices` off what is left of either unit's source. With none, it gives zeros.
  JAXGEMM_DEVICE Ring(const Params& p, const uint8_t* source, int first_left, int second_left)
      : p_(p),
        source_(source),
        left_{first_left, second_left},
        first_slot_(shared_address(threadIdx.x / kWarpSize * kRingSlots * kSlotBytes +
                                   lane_index() * kUnitBytes)),
        slot_(first_slot_) {
#pragma unroll 1
    for (int slot = 0; slot < kRingSlots; ++slot) refill();
  }

  // Waits for the next step's units, and for every copy that started before the ring's.
  JAXGEMM_DEVICE void await() const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kRingSlots - 1) : "memory");
  }

  JAXGEMM_DEVICE uint4 unit(int which) const {
    return *static_cast<const uint4*>(__cvta_shared_to_generic(slot_ + which * kSlotBytes / 2));
  }

  // Gives this step's slot to a later step, and moves on.
  JAXGEMM_DEVICE void refill() {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      copy_unit(slot_ + which * kSlotBytes / 2, source_ + which * p_.gap,
                left_[which] > 0 ? kUnitBytes : 0);
      left_[which] -= p_.slices;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    source_ += p_.stride;
    slot_ = slot_ == first_slot_ + (kRingSlots - 1) * kSlotBytes ? first_slot_ : slot_ + kSlotBytes;
  }

 private:
  static constexpr int kSlotBytes = 2 * kWarpSize * kUnitBytes;

  const Params& p_;
  const uint8_t* source_;
  int left_[2];
  const uint32_t first_slot_;
  uint32_t slot_;
};

}  // namespace jaxgemm::unsorted
