// Applies a Fusion to a fragment, in registers. Every GEMM kernel's epilogue goes through here.
#pragma once

#include "common/fragment.cuh"
#include "common/fusion.h"

namespace jaxgemm {

template <class Sum>
JAXGEMM_DEVICE Sum member_scalar(const Matrix& m, BatchIndex batch) {
  return m ? __ldg(m.at<const Sum>(batch)) : Sum{1};
}

// One row of numbers, as wide as a fragment. The lanes load it together and pass it round.
template <class Sum, int kCount>
class ColumnValues {
 public:
  JAXGEMM_DEVICE ColumnValues(const Matrix& m, const FragmentPlace& place) {
    const int col = place.col + threadIdx.x % 32, cols_left = m ? place.col_end - col : 0;
    with_element<Sum>(m.dtype, [&](auto zero) {
      const auto* source = m.at<const decltype(zero)>(place.batch, 0, col);
      const int64_t stride = opaque(32 * m.col_stride);
#pragma unroll
      for (int i = 0; i < kEach; ++i, source += stride) {
        own_[i] = 32 * i < cols_left ? static_cast<Sum>(__ldg(source)) : 1;
      }
    });
  }

  // Calls update(upper sum, lower sum, their column's number) for each of the thread's columns.
  template <class F>
  JAXGEMM_DEVICE void apply(Sum (&sums)[kCount], F&& update) const {
#pragma unroll
    for (int i = 0; i < kCount; i += i % 2 ? 3 : 1) {
      const int across = FragmentPlace::across(i);
      update(sums[i], sums[i + 2],
             __shfl_sync(kAllLanes, own_[across / 32], across % 32 + threadIdx.x % 4 * 2));
    }
  }

 private:
  static constexpr int kEach = ceil_div(2 * kCount, 32);
  Sum own_[kEach];
};

// The factors meet first: either alone may take a sum out of float32's range.
template <class Sum, int kCount>
JAXGEMM_DEVICE void apply_factors(Sum (&sums)[kCount], const Fusion& f,
                                  const FragmentPlace& place) {
  const auto row_factor = [&](int row) {
    return f.row_factors && row < place.row_end
               ? __ldg(f.row_factors.at<const Sum>(place.batch, row))
               : Sum{1};
  };
  const Sum alpha = member_scalar<Sum>(f.alpha, place.batch);
  const Sum above = alpha * row_factor(place.own_row()),
            below = alpha * row_factor(place.own_row() + 8);
  ColumnValues<Sum, kCount>(f.col_factors, place).apply(sums, [&](Sum& upper, Sum& lower, Sum col) {
    upper *= above * col;
    lower *= below * col;
  });
}

template <class Sum, int kCount>
JAXGEMM_DEVICE void add_term(Sum (&sums)[kCount], Sum weight, const Matrix& term,
                             const FragmentPlace& place) {
  if (term.row_stride == 0) {
    ColumnValues<Sum, kCount>(term, place).apply(sums, [&](Sum& upper, Sum& lower, Sum value) {
      upper += weight * value;
      lower += weight * value;
    });
    return;
  }
  for_each_piece<16>(sums, place, [&](auto& piece, const FragmentPlace& at) {
    for_each_element(piece, term, at, [&](Sum& sum, const auto* source, bool inside) {
      sum += weight * static_cast<Sum>(inside ? __ldg(source) : std::decay_t<decltype(*source)>{});
    });
  });
}

// SiLU and GELU are both x * sigmoid(x * (linear + cubic * x^2)).
template <class Sum, int kCount>
JAXGEMM_DEVICE void apply_gate(Sum (&sums)[kCount], bool gelu, DType result,
                               const FragmentPlace& place) {
  constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  const Sum linear = gelu ? kGeluLinear : 1, cubic = gelu ? 0.044715 * kGeluLinear : 0;
  const auto each = [&](auto& values, Sum scale, auto gate) {
#pragma unroll
    for (Sum& x : values) x *= gate(x * (scale * linear + scale * cubic * x * x));
  };
  for_each_piece<128 / sizeof(Sum)>(sums, place, [&](auto& piece, const FragmentPlace&) {
    if constexpr (std::is_same_v<Sum, double>) {
      each(piece, -1, [](double y) { return 1 / (1 + exp(y)); });
    } else if (result == DType::kBF16) {
      // One special function where the other needs two, and good to 11 bits, of which bf16 keeps 8.
      each(piece, 0.5f, [](float y) {
        asm("tanh.approx.f32 %0, %0;" : "+f"(y));
        return 0.5f + 0.5f * y;
      });
    } else {
      each(piece, -1, [](float y) { return __fdividef(1, 1 + __expf(y)); });
    }
  });
}

template <class Sum, int kCount>
JAXGEMM_DEVICE void fuse(Sum (&sums)[kCount], const Output& output, const FragmentPlace& place) {
  if (!output.fuses) return;
  const Fusion& f = output.fusion;
  if (f.row_factors || f.col_factors || f.alpha) apply_factors(sums, f, place);
#pragma unroll 1
  for (int second = 0; second < 2; ++second) {
    const Matrix& term = second ? f.bias : f.c;
    if (!term) continue;
    // As in BLAS, a beta of zero does not read c.
    const Sum weight = second ? 1 : member_scalar<Sum>(f.beta, place.batch);
    if (weight != 0) add_term(sums, weight, term, place);
  }
  if (f.activation == Activation::kRelu) {
#pragma unroll
    for (Sum& sum : sums) sum = sum < 0 ? 0 : sum;  // Keeps NaN.
  } else if (f.activation != Activation::kNone) {
    apply_gate(sums, f.activation == Activation::kGelu, output.out.dtype, place);
  }
}

// Starts to fetch what `fuse` will read for a fragment, so that the mainloop hides the wait.
JAXGEMM_DEVICE void prefetch_fusion(const Fusion& f, const FragmentPlace& place, int cols) {
  const int lane = threadIdx.x % 32, last_col = min(place.col + cols, place.col_end) - 1;
  if (place.row >= place.row_end || last_col < place.col) return;
  const int row = min(place.row + lane % kFragmentRows, place.row_end - 1);
  const auto prefetch = [&](const Matrix& m, int across) {
    const int64_t offset = m.offset(place.batch, row, min(place.col + across, last_col));
    const char* address = static_cast<const char*>(m.data) + offset * (bit_width(m.dtype) / 8);
    if (m) asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  };
  prefetch(f.row_factors, 0);
  prefetch(f.col_factors, lane * 8);
  prefetch(f.bias, lane * 8);
  if (!f.c) return;
#pragma unroll 1
  for (int across = lane / kFragmentRows * 32; across < cols; across += 64) prefetch(f.c, across);
}

}  // namespace jaxgemm
