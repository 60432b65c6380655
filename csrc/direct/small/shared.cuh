// Loads and stores at plain addresses of shared memory. With pointers, the compiler would work out
// the memory's base again in every loop, and add it to each.
#pragma once

#include "common/convert.cuh"

namespace jaxgemm::small {

template <class Element>
constexpr DType kTypeOf = std::is_same_v<Element, double>   ? DType::kF64
                          : std::is_same_v<Element, float>  ? DType::kF32
                          : std::is_same_v<Element, __half> ? DType::kF16
                                                            : DType::kBF16;

template <class T>
JAXGEMM_DEVICE T shared(int address) {
  if constexpr (sizeof(T) == 16) {
    uint4 x;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
    return x;
  } else if constexpr (sizeof(T) == 8) {
    double x;
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(x) : "r"(address));
    return x;
  } else {
    uint32_t word;
    if (sizeof(T) == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
    if (sizeof(T) == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address));
    if (sizeof(T) == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word) : "r"(address));
    __builtin_assume(uint64_t{word} >> 8 * sizeof(T) == 0);
    T x;
    memcpy(&x, &word, sizeof(T));
    return x;
  }
}

template <class T>
JAXGEMM_DEVICE void set_shared(int address, T x) {
  if constexpr (sizeof(T) == 16) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
                 "r"(x.z), "r"(x.w));
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("st.shared.f64 [%0], %1;" ::"r"(address), "d"(x));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(x));
  } else {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(bit_cast<uint16_t>(x)));
  }
}

// Loads two neighbours of type T.
template <class T, class Accum>
JAXGEMM_DEVICE void shared_pair(int address, Accum (&pair)[2]) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];" : "=d"(pair[0]), "=d"(pair[1]) : "r"(address));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair[0]), "=f"(pair[1]) : "r"(address));
  } else {
    const float2 two = unpack_pair<kTypeOf<T>>(shared<uint32_t>(address));
    pair[0] = two.x, pair[1] = two.y;
  }
}

// Stores two numbers as neighbours of type T.
template <class T, class Accum>
JAXGEMM_DEVICE void set_shared_pair(int address, Accum low, Accum high) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("st.shared.v2.f64 [%0], {%1, %2};" ::"r"(address), "d"(low), "d"(high));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(low), "f"(high));
  } else {
    set_shared(address, __uint_as_float(pack_pair<kTypeOf<T>>(low, high)));
  }
}

// These load matrices of 8 x 8 halves, one for each word.
template <bool kTransposes>
JAXGEMM_DEVICE void load_two(int address, uint32_t& w0, uint32_t& w1) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(w0), "=r"(w1)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(w0), "=r"(w1)
                 : "r"(address));
  }
}

template <bool kTransposes>
JAXGEMM_DEVICE void load_four(int address, uint32_t& w0, uint32_t& w1, uint32_t& w2, uint32_t& w3) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w0), "=r"(w1), "=r"(w2), "=r"(w3)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w0), "=r"(w1), "=r"(w2), "=r"(w3)
                 : "r"(address));
  }
}

}  // namespace jaxgemm::small
