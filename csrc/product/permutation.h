// Where the elements of a result go, if its rows and columns are axes that lie apart in memory.
#pragma once

#include "common/matrix.h"

namespace jaxgemm {

struct Permutation {
  static constexpr int kDigits = 3;
  static constexpr int kRun = 8;  // So many columns, from any multiple of it, stay together.

  // One of the matrix's four indices is a number whose digits are the result's own axes.
  struct Index {
    Divisor sizes[kDigits];
    int strides[kDigits];

    JAXGEMM_HOST_DEVICE int offset(int index) const {
      const auto [rest, first] = sizes[0].divide(index);
      const auto [third, second] = sizes[1].divide(rest);
      return first * strides[0] + second * strides[1] + third * strides[2];
    }
  };

  Index outer, inner, row, col;
};

// Throws unless each element of the 16-bit matrix `out` has a place inside it, and each run of
// columns an aligned one.
void check_permutation(const Permutation& permutation, const Matrix& out);

}  // namespace jaxgemm
