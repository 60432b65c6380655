// A block's tile, and a thread's place in it.
#pragma once

#include "common/device.h"
#include "unsorted/params.h"

namespace jaxgemm::unsorted {

template <class T>
JAXGEMM_DEVICE T* in_shared(int offset) {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_memory) + offset);
}

struct Tile {
  int group, first_choice, first_row;

  JAXGEMM_DEVICE explicit Tile(const Params& p) {
    const Divisor::Result place = p.groups.divide(blockIdx.x);
    group = place.remainder;
    first_choice = group * p.choices.value();
    first_row = place.quotient * (p.height.value() + p.second_half);
  }

  // The result is `count` or more if that choice of the block names no expert.
  JAXGEMM_DEVICE uint32_t expert(const Params& p, int choice) const {
    return __ldg(p.experts + first_choice + choice);
  }

  JAXGEMM_DEVICE const uint16_t* input(const Params& p, int choice) const {
    return p.input + p.sharing.divide(first_choice + choice).quotient * p.depth;
  }
};

struct Place {
  int unit, choice, slice;

  JAXGEMM_DEVICE Place(const Params& p, int index) {
    const Divisor::Result by_set = p.lanes.divide(index);
    const Divisor::Result by_slice = p.choices.divide(by_set.quotient);
    unit = by_set.remainder;
    choice = by_slice.remainder;
    slice = by_slice.quotient;
  }
};

}  // namespace jaxgemm::unsorted
