// A long group along K would leave its few tiles to as few SMs. So K has evenly spaced cuts, and a
// group that is longer than two spaces ends at its first. A second launch sums the piece after each
// cut, and a pass adds those to their groups' results, in order.
#pragma once

#include "product/gemm.h"

namespace jaxgemm {

struct Pieces {
  Groups groups;
  Matrix out, sums;  // The second is workspace: a float32 result for each cut.
  int32_t* table;    // Workspace too: the groups' ranges, the pieces', and the pieces' groups.

  static int64_t table_words(const Groups& groups, const Matrix& sums) {
    return 2 * int64_t{groups.count} + 3 * sums.inner;
  }

  JAXGEMM_HOST_DEVICE int count() const { return sums.inner; }
  JAXGEMM_HOST_DEVICE int32_t* ranges() const { return table + 2 * groups.count; }
  JAXGEMM_HOST_DEVICE int32_t* owners() const { return ranges() + 2 * count(); }

  // The products of the two launches.
  GemmProblem shortened(GemmProblem whole) const;
  GemmProblem rest(GemmProblem whole) const;
};

void check_pieces(const Pieces& pieces, const GemmProblem& whole);
void load_pieces();
void launch_cutting(const Pieces& pieces, cudaStream_t stream);
void launch_adding(const Pieces& pieces, cudaStream_t stream);

}  // namespace jaxgemm
