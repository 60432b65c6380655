// Moves tiles between global and shared memory, in the widest vectors that their runs allow.
#pragma once

#include "common/convert.cuh"
#include "einsum/tables.cuh"

namespace jaxgemm::einsum {

struct Offsets {
  uint32_t global, shared;
};

template <Array kArray, int kWidth>
JAXGEMM_DEVICE Offsets offsets_of(const Params& p, int vector) {
  const auto [run, within] = p.arrays[kArray].vectors_per_run.divide(vector);
  return {table(p, kRuns + 2 * kArray)[run] + within * kWidth,
          table(p, kRuns + 2 * kArray + 1)[run] + within * kWidth};
}

// Calls `body` with `width` as a constant. It is a power of two, and at most kMost.
template <int kMost, class F>
JAXGEMM_DEVICE void with_width(int width, F&& body) {
  if constexpr (kMost > 1) {
    if (width < kMost) return with_width<kMost / 2>(width, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Short runs fetch their whole cache lines to L2, where the neighbouring tiles soon find them.
template <int kBytes>
JAXGEMM_DEVICE void start_copy(void* target, const void* source) {
  const uint32_t address = __cvta_generic_to_shared(target);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(source));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(address), "l"(source),
                 "n"(kBytes));
  }
}

JAXGEMM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

JAXGEMM_DEVICE void await_oldest_stage(int stages) {
  static_assert(kMaxStages == 4);
  if (stages == 2) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (stages == 3) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (stages == 4) asm volatile("cp.async.wait_group 2;" ::: "memory");
}

template <class Element, Array kArray>
JAXGEMM_DEVICE Element* buffer(const Params& p, int index) {
  const ArrayParams& array = p.arrays[kArray];
  return reinterpret_cast<Element*>(shared_memory() + array.offset + index * array.pitch);
}

template <class Element, Array kArray>
JAXGEMM_DEVICE void start_load(const Params& p, uint32_t corner, int stage) {
  const ArrayParams& array = p.arrays[kArray];
  const Element* source = static_cast<const Element*>(array.data) + corner;
  Element* target = buffer<Element, kArray>(p, stage);
  with_width<16 / sizeof(Element)>(array.width, [&](auto width) {
    if constexpr (width * sizeof(Element) >= 4) {
#pragma unroll 2
      for (int i = threadIdx.x; i < array.vectors; i += blockDim.x) {
        const Offsets at = offsets_of<kArray, width>(p, i);
        start_copy<width * sizeof(Element)>(target + at.shared, source + at.global);
      }
    } else {
      // cp.async takes no less than four bytes, so these wait in registers, several at once.
      constexpr int kInFlight = 8;
#pragma unroll 1
      for (int first = threadIdx.x; first < array.vectors; first += kInFlight * blockDim.x) {
        Element values[kInFlight];
        uint32_t places[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int vector = min(first + i * int(blockDim.x), array.vectors - 1);
          const Offsets at = offsets_of<kArray, 1>(p, vector);
          values[i] = __ldg(source + at.global);
          places[i] = at.shared;
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (first + i * blockDim.x < array.vectors) target[places[i]] = values[i];
        }
      }
    }
  });
}

template <class T, int kWidth>
struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Vector {
  T values[kWidth];
};

// Adds up the slices in their order, and writes the result's tile.
template <class Result, class Accum>
JAXGEMM_DEVICE void store(const Params& p, uint32_t corner) {
  const ArrayParams& array = p.arrays[kOut];
  Result* target = static_cast<Result*>(array.data) + corner;
  with_width<4>(array.width, [&](auto width) {
#pragma unroll 1
    for (int i = threadIdx.x; i < array.vectors; i += blockDim.x) {
      const Offsets at = offsets_of<kOut, width>(p, i);
      const auto slice = [&](int index) {
        return *reinterpret_cast<Vector<Accum, width>*>(buffer<Accum, kOut>(p, index) + at.shared);
      };
      Vector<Accum, width> sum = slice(0);
      if (p.slice.radix > 1) {
#pragma unroll 4
        for (int index = 1; index < p.slice.radix; ++index) {
          const Vector<Accum, width> more = slice(index);
#pragma unroll
          for (int j = 0; j < width; ++j) sum.values[j] += more.values[j];
        }
      }
      Vector<Result, width> result;
#pragma unroll
      for (int j = 0; j < width; ++j) result.values[j] = static_cast<Result>(sum.values[j]);
      *reinterpret_cast<Vector<Result, width>*>(target + at.global) = result;
    }
  });
}

}  // namespace jaxgemm::einsum
