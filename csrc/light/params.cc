#include "light/params.h"

#include "common/device.h"
#include "common/tile_scheduler.h"

namespace jaxgemm::light {
namespace {

// Whether the lines, and so every other axis, are whole runs of this many elements.
bool has_runs_of(const Matrix& m, int length) {
  const int line = m.row_major() ? m.cols : m.rows;
  const int64_t stride = m.row_major() ? m.row_stride : m.col_stride;
  return (line | stride | m.inner_stride | m.outer_stride) % length == 0 &&
         reinterpret_cast<uintptr_t>(m.data) % 16 == 0;
}

int unit_length(const Matrix& m) { return m.dtype == DType::kF32 ? 4 : 8; }

}  // namespace

Params::Params(const GemmProblem& p, int tile_rows, int tile_cols)
    : tiles_across(ceil_div(p.n(), tile_cols)),
      tiles_down(TileScheduler::most_rows_of_tiles(p.out, tile_rows, p.row_groups())),
      inner_batch(p.out.inner),
      rows(p.m()),
      cols(p.n()),
      depth(p.k()),
      has_groups(p.row_groups() > 0),
      // Where an SM has several blocks, they hide each other's waits, and prefetching only costs.
      prefetches(count_tiles(p, tile_rows, tile_cols) <= sm_count()),
      fuses(p.fusion.any()),
      stores_vectors(p.out.row_major() && has_runs_of(p.out, 4)),
      a(p.a),
      b(p.b),
      b_scales(p.b_scales, p.b_scale_rows, p.b_scale_cols),
      a_scales(p.a_scales, 1, p.a_scale_cols),
      output(p.out, p.fusion),
      groups(p.groups) {}

int64_t count_tiles(const GemmProblem& p, int tile_rows, int tile_cols) {
  return TileScheduler::count(p.out, tile_rows, tile_cols, p.row_groups());
}

bool has_aligned_units(const GemmProblem& p) {
  const bool is_transposed = p.b.dtype == DType::kF32 && direct::is_mn_major(p);
  return p.a.row_major() && has_runs_of(p.a, unit_length(p.a)) && p.k() % unit_length(p.a) == 0 &&
         (is_transposed || has_runs_of(p.b, unit_length(p.b)));
}

void check(const GemmProblem& p, const Schedule& s, int tile_rows, int tile_cols) {
  direct::check_operands(p);
  require(direct::is_k_major(p.a), "this kernel reads its first operand only along K, not ", p.a);
  require(s.cluster_m == 1 && s.cluster_n == 1 && s.splits == 1,
          "this kernel has no clusters, and does not split K");
  check_tiles(p, s, tile_rows, tile_cols);
}

}  // namespace jaxgemm::light
