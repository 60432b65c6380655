#include "direct/small/product.h"

#include <utility>

namespace jaxgemm::small {
namespace {

Tensor view(const Matrix& m, Axis rows, Axis cols) {
  Tensor x{m.data, m.dtype, m.outer_stride, {m.inner_stride}};
  x.strides[rows] = m.row_stride;
  x.strides[cols] = m.col_stride;
  return x;
}

// Narrow codes are copied as bytes.
Tensor as_bytes(Tensor codes, int depth) {
  const int per_byte = 8 / bit_width(std::exchange(codes.dtype, DType::kI8));
  codes.other_stride /= per_byte;
  for (const Axis axis : {kBatch, kRow, kCol}) codes.strides[axis] /= per_byte;
  codes.own_depth = depth / per_byte;
  return codes;
}

}  // namespace

Product::Product(const GemmProblem& p)
    : sizes{p.out.inner, p.m(), p.n(), p.k()},
      other_size(p.out.outer),
      out(view(p.out, kRow, kCol)) {
  const auto add = [&](const Tensor& x) {
    if (!x.data) return 0;
    inputs[input_count] = x;
    return input_count++;
  };
  add(view(p.a, kRow, kDepth));
  add(view(p.b, kCol, kDepth));

  // Block FP8 is exact in bf16 only without its scales. So if those of both operands span all of K,
  // they multiply the sums instead.
  const auto spans_depth = [](const Matrix& m) { return m && m.cols == 1; };
  const bool may_defer = spans_depth(p.a_scales) && spans_depth(p.b_scales);
  Tensor deferred[2];
  for (const int side : {0, 1}) {
    const Matrix& scales = side ? p.b_scales : p.a_scales;
    if (!scales) continue;
    encodings[side] = {true, inputs[side].dtype};
    inputs[side] = as_bytes(inputs[side], p.k());
    Tensor x = view(scales, side ? kCol : kRow, kDepth);
    if (may_defer && is_wide(scales.dtype)) {
      deferred[side] = x;
      continue;
    }
    encodings[side].scales = input_count;
    encodings[side].block_shift = __builtin_ctz(side ? p.b_scale_cols : p.a_scale_cols);
    x.own_depth = scales.cols;
    add(x);
  }

  const Fusion& f = p.fusion;
  terms.first = input_count;
  for (const Matrix* m : {&f.alpha, &f.row_factors, &f.col_factors}) add(view(*m, kRow, kCol));
  for (const Tensor& x : deferred) add(x);
  terms.end_of_factors = input_count;
  if (f.c) terms.beta = add(view(f.beta, kRow, kCol));
  terms.c = add(view(f.c, kRow, kCol));
  terms.bias = add(view(f.bias, kRow, kCol));
  choose_batch_level();
}

void Product::transpose() {
  std::swap(sizes[kRow], sizes[kCol]);
  std::swap(inputs[0], inputs[1]);
  std::swap(encodings[0], encodings[1]);
  for_each_tensor([](Tensor& x) { std::swap(x.strides[kRow], x.strides[kCol]); });
}

int Product::contiguous_batch_element() const {
  int least = 0;
  for (const Tensor* x : {&out, inputs, inputs + 1}) {
    if (x->strides[kBatch] == 1 && (!least || x->element_bytes() < least))
      least = x->element_bytes();
  }
  return least;
}

void Product::swap_batch_levels() {
  std::swap(sizes[kBatch], other_size);
  for_each_tensor([](Tensor& x) { std::swap(x.strides[kBatch], x.other_stride); });
}

void Product::merge_batch_levels() {
  bool merges = int64_t{other_size} * sizes[kBatch] <= INT32_MAX / 2;
  for_each_tensor(
      [&](Tensor& x) { merges &= x.other_stride == x.strides[kBatch] * sizes[kBatch]; });
  if (!merges) return;
  sizes[kBatch] *= std::exchange(other_size, 1);
  for_each_tensor([](Tensor& x) { x.other_stride = 0; });
}

// Windows span the level with the shorter stride, unless it is too short to fill one.
void Product::choose_batch_level() {
  constexpr int kWorthwhileElements = 2048;
  if (out.other_stride < out.strides[kBatch]) swap_batch_levels();
  if (sizes[kBatch] == 1) swap_batch_levels();
  merge_batch_levels();
  if (contiguous_batch_element() && sizes[kBatch] >= 8) return;
  const double m = sizes[kRow], n = sizes[kCol], k = sizes[kDepth];
  const bool is_short = sizes[kBatch] * (m * n + (m + n) * k) < kWorthwhileElements;
  const bool other_is_contiguous = inputs[0].other_stride == 1 || inputs[1].other_stride == 1;
  if (is_short ? other_size > sizes[kBatch] : other_is_contiguous && other_size >= 8) {
    swap_batch_levels();
  }
}

}  // namespace jaxgemm::small
