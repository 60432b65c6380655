// A strided view of device memory: what the FFI layer hands to every launcher.
#pragma once

#include <cstdint>
#include <ostream>

#include "common/arithmetic.h"

namespace jaxgemm {

enum class DType { kF64, kF32, kBF16, kF16, kE4M3, kE5M2, kE2M1, kE8M0, kI32, kI8, kI4 };

JAXGEMM_HOST_DEVICE constexpr int bit_width(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return 64;
    case DType::kF32:
    case DType::kI32:
      return 32;
    case DType::kBF16:
    case DType::kF16:
      return 16;
    case DType::kE2M1:
    case DType::kI4:
      return 4;
    default:
      return 8;
  }
}

JAXGEMM_HOST_DEVICE constexpr bool is_half(DType dtype) { return bit_width(dtype) == 16; }
constexpr bool is_wide(DType dtype) { return is_half(dtype) || dtype == DType::kF32; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }
constexpr bool is_narrow_integer(DType dtype) { return dtype == DType::kI8 || dtype == DType::kI4; }

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"f64",  "f32",  "bf16", "f16", "e4m3", "e5m2",
                                    "e2m1", "e8m0", "i32",  "i8",  "i4"};
  return out << kNames[static_cast<int>(dtype)];
}

// A batch has two levels, so that an operand can be shared along one and vary along the other.
struct BatchIndex {
  int outer, inner;
};

// Strides count elements. An axis of size 1 has stride 0, which broadcasts it.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int outer = 1, inner = 1, rows = 1, cols = 1;
  int64_t outer_stride = 0, inner_stride = 0, row_stride = 0, col_stride = 0;

  JAXGEMM_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  JAXGEMM_HOST_DEVICE int64_t offset(BatchIndex batch, int row = 0, int col = 0) const {
    return batch.outer * outer_stride + batch.inner * inner_stride + row * row_stride +
           col * col_stride;
  }

  template <class T>
  JAXGEMM_HOST_DEVICE T* at(BatchIndex batch, int row = 0, int col = 0) const {
    return static_cast<T*>(data) + offset(batch, row, col);
  }

  JAXGEMM_HOST_DEVICE Matrix transposed() const {
    return {data, dtype,        outer,        inner,      cols,
            rows, outer_stride, inner_stride, col_stride, row_stride};
  }

  int64_t batch_size() const { return int64_t{outer} * inner; }
  int64_t total_rows() const { return batch_size() * rows; }
  bool row_major() const { return col_stride == 1; }
};

// Whether two matrices have the same shape and strides. Their addresses and types may differ.
inline bool same_layout(const Matrix& x, const Matrix& y) {
  return x.outer == y.outer && x.inner == y.inner && x.rows == y.rows && x.cols == y.cols &&
         x.outer_stride == y.outer_stride && x.inner_stride == y.inner_stride &&
         x.row_stride == y.row_stride && x.col_stride == y.col_stride;
}

// A contiguous row is a row of a row-major matrix, or a column of a column-major one. TMA and
// vector loads need each to start at a multiple of 16 bytes, and to be a multiple of 16 bytes long.
inline bool has_aligned_contiguous_rows(const Matrix& m) {
  const auto aligned = [&](int64_t elements) { return elements * bit_width(m.dtype) % 128 == 0; };
  const bool rows_aligned = m.row_major()
                                ? aligned(m.cols) && aligned(m.row_stride)
                                : m.row_stride == 1 && aligned(m.rows) && aligned(m.col_stride);
  return rows_aligned && aligned(m.inner_stride) && aligned(m.outer_stride) &&
         reinterpret_cast<uintptr_t>(m.data) % 16 == 0;
}

inline std::ostream& operator<<(std::ostream& out, const Matrix& m) {
  return out << m.dtype << "[" << m.outer << "," << m.inner << "," << m.rows << "," << m.cols
             << "]";
}

}  // namespace jaxgemm
