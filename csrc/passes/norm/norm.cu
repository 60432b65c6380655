#include "common/convert.cuh"
#include "passes/norm/norm.h"

namespace jaxgemm {
namespace {

// The next product needs whole SMs, so the rows share as few blocks as they can.
constexpr int kRowsPerBlock = 3, kWarpsPerRow = 8, kThreadsPerRow = kWarpsPerRow * kWarpSize;
constexpr int kVector = 8;

struct Params {
  const void *x, *gain, *bias;
  __nv_bfloat16* out;
  int rows, cols;
  float epsilon;
  bool centers, has_successor;
};

template <class Element>
struct alignas(16) Vector {
  Element elements[kVector];

  static JAXGEMM_DEVICE const Vector* at(const void* data, int64_t index) {
    return reinterpret_cast<const Vector*>(static_cast<const Element*>(data) + index);
  }
  JAXGEMM_DEVICE float operator[](int i) const { return static_cast<float>(elements[i]); }
};

JAXGEMM_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Sums over the threads of a row, in a fixed order. Each `parts` serves one sum.
JAXGEMM_DEVICE float sum_over_row(float value, float (&parts)[kWarpsPerRow], int row_in_block) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(kAllLanes, value, step);
  if (lane_index() == 0) parts[threadIdx.x / kWarpSize % kWarpsPerRow] = value;
  asm volatile("bar.sync %0, %1;" ::"r"(1 + row_in_block), "n"(kThreadsPerRow) : "memory");
  float sum = 0;
#pragma unroll
  for (const float part : parts) sum += part;
  return sum;
}

// It reads a row from L2 once, and then again from L1. Prefetching the next product's weights here
// was measured to cost more than it saves.
template <class Input, class Term>
__global__ void __launch_bounds__(kRowsPerBlock* kThreadsPerRow)
    norm_kernel(const __grid_constant__ Params p) {
  __shared__ float parts[2][kRowsPerBlock][kWarpsPerRow];
  // The next kernel waits for this one to end, and this one for the one before it.
  if (p.has_successor) let_next_kernel_start();
  const int row_in_block = threadIdx.x / kThreadsPerRow;
  const int row = blockIdx.x * kRowsPerBlock + row_in_block;
  if (row >= p.rows) return;
  const int64_t start = int64_t{row} * p.cols;
  const auto for_each_vector = [&](auto body) {
#pragma unroll 2
    for (int col = threadIdx.x % kThreadsPerRow * kVector; col < p.cols;
         col += kThreadsPerRow * kVector)
      body(col);
  };
  for_each_vector([&](int col) {
    if (p.gain) prefetch_to_l1(Vector<Term>::at(p.gain, col));
    if (p.bias) prefetch_to_l1(Vector<Term>::at(p.bias, col));
  });
  await_earlier_kernels();

  float mean = 0;
  const auto mean_of = [&](auto function, float (&own_parts)[kWarpsPerRow]) {
    float sum = 0;
    for_each_vector([&](int col) {
      const Vector<Input> x = *Vector<Input>::at(p.x, start + col);
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum += function(x[i] - mean);
    });
    return sum_over_row(sum, own_parts, row_in_block) / p.cols;
  };
  if (p.centers) mean = mean_of([](float y) { return y; }, parts[0][row_in_block]);
  const float variance = mean_of([](float y) { return y * y; }, parts[1][row_in_block]);
  const float factor = rsqrtf(variance + p.epsilon);

  for_each_vector([&](int col) {
    const Vector<Input> x = *Vector<Input>::at(p.x, start + col);
    Vector<Term> gain, bias;
    if (p.gain) gain = *Vector<Term>::at(p.gain, col);
    if (p.bias) bias = *Vector<Term>::at(p.bias, col);
    Vector<__nv_bfloat16> out;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      out.elements[i] = __float2bfloat16((x[i] - mean) * factor * (p.gain ? gain[i] : 1.0f) +
                                         (p.bias ? bias[i] : -0.0f));
    }
    *reinterpret_cast<Vector<__nv_bfloat16>*>(p.out + start + col) = out;
  });
}

template <class Input>
auto loaded_kernel(DType of_terms) {
  return of_terms == DType::kF32 ? load_kernel<norm_kernel<Input, float>>()
                                 : load_kernel<norm_kernel<Input, __nv_bfloat16>>();
}

auto loaded_kernel(const Norm& p) {
  const DType of_terms = (p.gain ? p.gain : p.bias).dtype;
  return p.x.dtype == DType::kF32 ? loaded_kernel<float>(of_terms)
                                  : loaded_kernel<__nv_bfloat16>(of_terms);
}

}  // namespace

void check_norm(const Norm& p) {
  const auto is_read = [](const Matrix& m) {
    return m.dtype == DType::kBF16 || m.dtype == DType::kF32;
  };
  require(is_read(p.x) && p.out.dtype == DType::kBF16 && same_layout(p.x, p.out) &&
              p.x.batch_size() == 1 && p.x.row_major() && p.x.cols % kVector == 0,
          "a norm takes one matrix of bf16 or f32, with contiguous rows that are a multiple of ",
          kVector, " long, and gives one of bf16, not ", p.x, " and ", p.out);
  for (const Matrix* m : {&p.gain, &p.bias}) {
    require(!*m || (is_read(*m) && m->total_rows() == 1 && m->cols == p.x.cols &&
                    m->dtype == (p.gain ? p.gain : p.bias).dtype),
            "a norm's gain and bias must each be a row of ", p.x.cols,
            ", both in bf16 or both in f32, not ", *m);
  }
}

void load_norm(const Norm& p) { loaded_kernel(p); }

void launch_norm(const Norm& p, cudaStream_t stream) {
  const Params params{
      p.x.data,       p.gain.data, p.bias.data, static_cast<__nv_bfloat16*>(p.out.data),
      p.x.rows,       p.x.cols,    p.epsilon,   p.centers,
      p.has_successor};
  const int blocks = ceil_div(p.x.rows, kRowsPerBlock);
  const int threads = std::min(p.x.rows, kRowsPerBlock) * kThreadsPerRow;
  launch_kernel(loaded_kernel(p), {dim3(blocks), threads, stream, 0, p.start}, params);
}

}  // namespace jaxgemm
