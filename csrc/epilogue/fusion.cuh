// Applies a Fusion to a fragment, in registers. Every GEMM kernel's epilogue goes through here.
#pragma once

#include "epilogue/fragment.cuh"
#include "epilogue/fusion.h"

namespace jaxgemm {

template <class Accum>
JAXGEMM_DEVICE Accum batch_scalar(const Matrix& m, BatchIndex batch) {
  return m ? __ldg(m.at<const Accum>(batch)) : Accum{1};
}

// One row of numbers, as wide as a fragment. The lanes load it together, and share it by shuffles.
template <class Accum, int kCount>
class ColumnValues {
 public:
  template <class Element>
  JAXGEMM_DEVICE void load(const Matrix& m, const FragmentPlace& place) {
    const int col = place.col + threadIdx.x % 32, cols_left = m ? place.col_end - col : 0;
    const auto* source = m.at<const Element>(place.batch, 0, col);
    const int64_t stride = opaque(32 * m.col_stride);
#pragma unroll
    for (int i = 0; i < kEach; ++i, source += stride) {
      own_[i] = 32 * i < cols_left ? static_cast<Accum>(__ldg(source)) : 1;
    }
  }

  // Calls update(upper accumulator, lower accumulator, their column's number) for each of the
  // thread's columns.
  template <class F>
  JAXGEMM_DEVICE void apply(Accum (&accum)[kCount], F&& update) const {
#pragma unroll
    for (int i = 0; i < kCount; i += i % 2 ? 3 : 1) {
      const int across = FragmentPlace::across(i);
      update(accum[i], accum[i + 2],
             __shfl_sync(kAllLanes, own_[across / 32], across % 32 + threadIdx.x % 4 * 2));
    }
  }

 private:
  static constexpr int kEach = ceil_div(2 * kCount, 32);
  Accum own_[kEach];
};

// The factors are multiplied together first, because either alone may take an accumulator out of
// float32's range.
template <class Accum, int kCount>
JAXGEMM_DEVICE void apply_factors(Accum (&accum)[kCount], const Fusion& f,
                                  const FragmentPlace& place) {
  const auto row_factor = [&](int row) {
    return f.row_factors && row < place.row_end
               ? __ldg(f.row_factors.at<const Accum>(place.batch, row))
               : Accum{1};
  };
  const Accum alpha = batch_scalar<Accum>(f.alpha, place.batch);
  const Accum above = alpha * row_factor(place.own_row()),
              below = alpha * row_factor(place.own_row() + 8);
  ColumnValues<Accum, kCount> cols;
  cols.template load<Accum>(f.col_factors, place);
  cols.apply(accum, [&](Accum& upper, Accum& lower, Accum col) {
    upper *= above * col;
    lower *= below * col;
  });
}

// Transposes 4 x 4 words within a quad of lanes: lane i ends with word i of each of the four.
JAXGEMM_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool high = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < 4; i += i % distance == distance - 1 ? distance + 1 : 1) {
      uint32_t &first = words[i], &second = words[i + distance];
      const uint32_t received = __shfl_xor_sync(kAllLanes, high ? first : second, distance);
      first = high ? received : first;
      second = high ? second : received;
    }
  }
}

// Adds a bf16 `c`, such as a residual. L1 spends a cycle on each row that a load touches, so the
// loads are as wide as possible. Element by element, they would add a seventh to a large product's
// time.
template <int kCount>
JAXGEMM_DEVICE void add_aligned_rows(float (&accum)[kCount], float weight, const Matrix& term,
                                     const FragmentPlace& place) {
  const int col = place.col + threadIdx.x % 4 * 8;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    // The branch keeps ptxas from loading both rows at once, for which some tiles lack the
    // registers.
    if ((kCount == 80 || kCount == 96) && place.row + 8 * lower >= place.row_end) break;
    const int row = min(place.own_row() + 8 * lower, place.row_end - 1);
    const auto* source = reinterpret_cast<const uint4*>(term.at<uint16_t>(place.batch, row, col));
    uint4 loaded[ceil_div(kCount, 16)] = {};
#pragma unroll
    for (int i = 0; i < ceil_div(kCount, 16); ++i) {
      if (32 * i < place.col_end - col) loaded[i] = __ldg(source + 4 * i);
    }
#pragma unroll
    for (int first = 0; first < kCount; first += 16) {
      const uint4& own = loaded[first / 16];
      uint32_t words[4] = {own.x, own.y, own.z, own.w};
      transpose_in_quad(words);
#pragma unroll
      for (int i = 0; i < 4 && first + 4 * i < kCount; ++i) {
        const float2 two = unpack_pair<DType::kBF16>(words[i]);
        accum[first + 4 * i + 2 * lower] += weight * two.x;
        accum[first + 4 * i + 2 * lower + 1] += weight * two.y;
      }
    }
  }
}

// Adds a float32 `c`, as in gradient accumulation. A quad of lanes reads one sector of each of its
// rows.
template <int kCount>
JAXGEMM_DEVICE void add_aligned_floats(float (&accum)[kCount], float weight, const Matrix& term,
                                       const FragmentPlace& place) {
  const int cols_left = place.col_end - place.own_col();
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (place.row + 8 * lower >= place.row_end) break;
    const int row = min(place.own_row() + 8 * lower, place.row_end - 1);
    const auto* source =
        reinterpret_cast<const float2*>(term.at<float>(place.batch, row, place.own_col()));
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 two = 2 * i < cols_left ? __ldg(source + i) : float2{};
      accum[i + 2 * lower] += weight * two.x;
      accum[i + 2 * lower + 1] += weight * two.y;
    }
  }
}

template <class Accum, int kCount>
JAXGEMM_DEVICE void add_row(Accum (&accum)[kCount], Accum weight, const Matrix& term,
                            const FragmentPlace& place) {
  ColumnValues<Accum, kCount> row;
  with_element<Accum>(term.dtype,
                      [&](auto zero) { row.template load<decltype(zero)>(term, place); });
  row.apply(accum, [&](Accum& upper, Accum& lower, Accum value) {
    upper += weight * value;
    lower += weight * value;
  });
}

template <class Accum, int kCount>
JAXGEMM_DEVICE void add_term(Accum (&accum)[kCount], Accum weight, const Matrix& term,
                             const FragmentPlace& place) {
  if (term.row_stride == 0) return add_row(accum, weight, term, place);
  if (kCount > 16 && term.col_stride == 0) {  // This is how a swapped kernel sees a bias.
    Accum rows[2];
    with_element<Accum>(term.dtype, [&](auto zero) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int row = min(place.own_row() + 8 * lower, place.row_end - 1);
        rows[lower] = static_cast<Accum>(__ldg(term.at<const decltype(zero)>(place.batch, row)));
      }
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) accum[i] += weight * rows[i % 4 / 2];
    return;
  }
  for_each_piece<16>(accum, place, [&](auto& piece, const FragmentPlace& at) {
    for_each_element(piece, term, at, [&](Accum& sum, const auto* source, bool inside) {
      sum +=
          weight * static_cast<Accum>(inside ? __ldg(source) : std::decay_t<decltype(*source)>{});
    });
  });
}

// Returns sigmoid(2 * x) with one special-function instruction, where the exact formula needs two.
// It is good to 11 bits, of which bf16 keeps 8.
JAXGEMM_DEVICE float sigmoid_of_twice(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return 0.5f + 0.5f * x;
}

template <class Accum, int kCount>
JAXGEMM_DEVICE void apply_gate(Accum (&accum)[kCount], bool gelu, DType result,
                               const FragmentPlace& place) {
  const Accum linear = gelu ? kGeluLinear : 1, cubic = gelu ? kGeluCubic : kNegligibleCubic;
  const auto each = [&](auto& values, Accum scale, auto gate) {
#pragma unroll
    for (Accum& x : values) x *= gate(x * (scale * linear + scale * cubic * x * x));
  };
  for_each_piece<128 / sizeof(Accum)>(accum, place, [&](auto& piece, const FragmentPlace&) {
    if constexpr (std::is_same_v<Accum, double>) {
      each(piece, -1, [](double y) { return 1 / (1 + exp(y)); });
    } else if (result == DType::kBF16) {
      each(piece, 0.5f, [](float y) { return sigmoid_of_twice(y); });
    } else {
      each(piece, -1, [](float y) { return __fdividef(1, 1 + __expf(y)); });
    }
  });
}

template <class Accum, int kCount>
JAXGEMM_DEVICE void activate(Accum (&accum)[kCount], const Output& output,
                             const FragmentPlace& place) {
  const Activation activation = output.fusion.activation;
  if (activation == Activation::kRelu) {
#pragma unroll
    // Unlike fmaxf, this keeps NaN.
    for (int i = 0; i < kCount; ++i) accum[i] = accum[i] < 0 ? 0 : accum[i];
  } else if (activation != Activation::kNone) {
    apply_gate(accum, activation == Activation::kGelu, output.out.dtype, place);
  }
}

// Applies everything that comes before the activation.
template <class Accum, int kCount>
JAXGEMM_DEVICE void fuse_terms(Accum (&accum)[kCount], const Output& output,
                               const FragmentPlace& place) {
  const Fusion& f = output.fusion;
  if (f.row_factors || f.col_factors || f.alpha) apply_factors(accum, f, place);
#pragma unroll 1
  for (int second = 0; second < 2; ++second) {
    const Matrix& term = second ? f.bias : f.c;
    if (!term) continue;
    // As in BLAS, a beta of zero does not read c.
    const Accum weight = second ? 1 : batch_scalar<Accum>(f.beta, place.batch);
    if (weight == 0) continue;
    if constexpr (std::is_same_v<Accum, float> && kCount > 32) {
      if (!second && output.c_has_aligned_rows) {
        term.dtype == DType::kF32 ? add_aligned_floats(accum, weight, term, place)
                                  : add_aligned_rows(accum, weight, term, place);
        continue;
      }
    }
    add_term(accum, weight, term, place);
  }
}

template <class Accum, int kCount>
JAXGEMM_DEVICE void fuse(Accum (&accum)[kCount], const Output& output, const FragmentPlace& place) {
  if (!output.fuses) return;
  fuse_terms(accum, output, place);
  activate(accum, output, place);
}

// Does what `fuse` does, for a kernel whose threads hold one accumulator each.
template <class Accum>
JAXGEMM_DEVICE Accum fuse_element(Accum sum, const Output& output, BatchIndex batch, int row,
                                  int col) {
  const Fusion& f = output.fusion;
  const auto factor = [&](const Matrix& m) { return m ? *m.at<Accum>(batch, row, col) : Accum{1}; };
  const auto term = [&](const Matrix& m) -> Accum {
    if (!m) return 0;
    if constexpr (std::is_same_v<Accum, double>) return *m.at<double>(batch, row, col);
    return load_as_float(m.data, m.dtype, m.offset(batch, row, col));
  };
  Accum accum[] = {sum * (factor(f.alpha) * factor(f.row_factors) * factor(f.col_factors))};
  if (const Accum beta = factor(f.beta); beta != 0) accum[0] += beta * term(f.c);
  accum[0] += term(f.bias);
  activate(accum, output, {});
  return accum[0];
}

// Starts to fetch what `fuse` will read for a fragment, so that the mainloop hides the wait.
JAXGEMM_DEVICE void prefetch_fusion(const Fusion& f, const FragmentPlace& place, int cols) {
  const int lane = threadIdx.x % 32, last_col = min(place.col + cols, place.col_end) - 1;
  if (place.row >= place.row_end || last_col < place.col) return;
  const int row = min(place.row + lane % kFragmentRows, place.row_end - 1);
  // This is a loop to keep the code short.
#pragma unroll 1
  for (int term = 0; term < 4; ++term) {
    const Matrix& m = term == 0   ? f.row_factors
                      : term == 1 ? f.col_factors
                      : term == 2 ? f.bias
                                  : f.c;
    if (!m) continue;
    // The lanes divide a broadcast row among them. Otherwise each takes half of one row.
    const bool one_row = m.row_stride == 0;
    const int bytes = m.dtype == DType::kF64 ? 8 : m.dtype == DType::kF32 ? 4 : 2;
    const int end = m.col_stride == 0 ? 1 : cols;
#pragma unroll 1
    for (int across = one_row ? lane * 8 : lane / kFragmentRows * 32; across < end;
         across += one_row ? 256 : 64) {
      const int64_t offset = m.offset(place.batch, row, min(place.col + across, last_col));
      asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<char*>(m.data) + offset * bytes));
    }
  }
}

}  // namespace jaxgemm
