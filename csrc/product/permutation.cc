#include "product/permutation.h"

#include <climits>
#include <utility>

#include "common/error.h"

namespace jaxgemm {

void check_permutation(const Permutation& p, const Matrix& out) {
  const int64_t elements = out.total_rows() * out.cols;
  require(is_half(out.dtype) && elements <= INT_MAX && has_aligned_contiguous_rows(out),
          "a permuted result must have 16 bits, aligned rows and under 2^31 elements, unlike ",
          out);
  require(p.col.strides[0] == 1 && p.col.sizes[0].value() % Permutation::kRun == 0,
          "the columns of a permuted result must lie in runs of ", Permutation::kRun);
  const std::pair<const Permutation::Index*, int> indices[] = {
      {&p.outer, out.outer}, {&p.inner, out.inner}, {&p.row, out.rows}, {&p.col, out.cols}};
  int64_t last = 0;
  for (auto [index, rest] : indices) {
    for (int i = 0; i < Permutation::kDigits; ++i) {
      const int size = index->sizes[i].value(), stride = index->strides[i];
      const bool is_contiguous = index == &p.col && i == 0;
      require(rest % size == 0 && stride >= 0 && (is_contiguous || stride % Permutation::kRun == 0),
              "an axis of ", size, " with a stride of ", stride, " is no part of ", out);
      rest /= size;
      last += int64_t{size - 1} * stride;
    }
    require(rest == 1 && last < elements, "the permutation does not fit the result ", out);
  }
}

}  // namespace jaxgemm
