#include "sm90/params.h"

#include <algorithm>

#include "common/device.h"
#include "sm90/tensor_map.h"

namespace jaxgemm::sm90 {
namespace {

int step_count(const KernelTraits& kernel, const GemmProblem& problem) {
  return ceil_div(problem.k(), kernel.step_elements);
}

// The pipeline gets all the shared memory that nothing else needs.
int stage_count(const KernelTraits& kernel, const Schedule& schedule) {
  const int free_bytes = shared_bytes_per_block(schedule.blocks_per_sm) - kBarrierBytes -
                         kernel.store_bytes - kernel.scale_bytes;
  return std::min(free_bytes / kernel.stage_bytes, kMaxStages);
}

// TMA's bounds are fixed, but a group must end where the device says. In this view, member `end`
// of the inner batch level is the operand moved so that its K ends at `end`. TMA then reads zeros
// for what follows the group, and nothing that precedes the operand is ever asked for.
Matrix sliding_along_depth(Matrix m) {
  m.inner_stride = m.col_stride = std::max<int64_t>(m.col_stride, m.rows);
  m.inner = m.cols + 1;
  m.data = static_cast<char*>(m.data) - m.cols * m.col_stride * bit_width(m.dtype) / 8;
  return m;
}

OperandParams make_operand(const KernelTraits& kernel, const Matrix& m, int tile_rows,
                           bool multicast) {
  // A short operand leaves the rest of its stage stale. That reaches only rows never stored.
  const int rows = std::min(tile_rows, multicast ? round_up(m.rows, 16) : m.rows);
  const bool mn_major = !m.row_major();
  const int element_bytes = ceil_div(bit_width(m.dtype), 8);
  const int step_bytes = kernel.step_elements * bit_width(m.dtype) / 8;
  const int line_bytes = std::min(step_bytes, kLineBytes), line_length = line_bytes / element_bytes;
  const int lines = (mn_major ? kernel.step_elements : rows) / (multicast ? 2 : 1);
  const int slabs = mn_major ? ceil_div(rows, line_length) : step_bytes / line_bytes;
  return {make_tensor_map(m, {lines, line_bytes}, /*rounds_to_tf32=*/true),
          m.dtype,
          mn_major,
          multicast,
          lines,
          line_bytes,
          line_length,
          mn_major ? 0 : step_bytes / element_bytes,
          mn_major ? kernel.step_elements : 0,
          slabs,
          (mn_major ? kernel.step_elements : tile_rows) * line_bytes,
          slabs * lines * (multicast ? 2 : 1) * line_bytes,
          {m.outer > 1, m.inner > 1}};
}

EpilogueParams make_epilogue(const KernelTraits& kernel, const GemmProblem& p, int splits) {
  const Output output(p.out, p.fusion);
  const bool use_tma =
      !kernel.swapped && !p.row_mask && p.out.row_major() && has_aligned_lines(p.out);
  const int wide = p.n() >= kernel.tile_cols ? wide_slots(kernel.tile_cols) : 0;
  return {
      use_tma ? make_tensor_map(p.out, {kWarpRows, kLineBytes}) : CUtensorMap{},
      use_tma && wide > 1 ? make_tensor_map(p.out, {kWarpRows, kLineBytes, wide}) : CUtensorMap{},
      kernel.swapped ? output.transposed() : output,
      p.row_mask,
      use_tma,
      output.fuses || splits > 1 || p.row_groups() > 0,
      p.out.inner > 1};
}

Params make_params(const KernelTraits& kernel, const GemmProblem& p, const Schedule& schedule) {
  const auto view = [&](const Matrix& m) {
    return p.groups.axis == Groups::Axis::kDepth ? sliding_along_depth(m) : m;
  };
  Params params;
  params.a = make_operand(kernel, view(p.a), kernel.tile_rows, schedule.cluster_n == 2);
  params.b = make_operand(kernel, view(p.b), kernel.tile_cols, schedule.cluster_m == 2);
  params.epilogue = make_epilogue(kernel, p, schedule.splits);
  params.a_scales = {p.a_scales, 0, kScaleBlock};
  params.b_scales = {p.b_scales, __builtin_ctz(p.b_scale_rows), p.b_scale_cols};
  params.b_interleaved = p.b_interleaved;
  params.scheduler =
      TileScheduler(p.out, kernel.tile_rows * schedule.cluster_m,
                    kernel.tile_cols * schedule.cluster_n, schedule.band, p.row_groups());
  params.groups = p.groups;
  params.rows = p.m();
  params.cols = p.n();
  params.splits = Divisor(schedule.splits);
  params.cluster_m = schedule.cluster_m;
  params.cluster_n = schedule.cluster_n;
  params.steps = step_count(kernel, p);
  params.stages = stage_count(kernel, schedule);
  params.slots_offset = kBarrierBytes + params.stages * kernel.stage_bytes;
  params.scales_offset = params.slots_offset + kernel.store_bytes;
  return params;
}

}  // namespace

void check_schedule(const KernelTraits& kernel, const GemmProblem& p, const Schedule& s) {
  for (const Matrix* operand : {&p.a, &p.b}) {
    require(has_aligned_lines(*operand), "TMA cannot address the operand ", *operand,
            ": its contiguous axis must be padded to a multiple of 16 bytes");
  }
  require(kernel.swapped || p.out.row_major() || p.n() == 1,
          "the rows of the result must be contiguous");
  require(s.cluster_m >= 1 && s.cluster_n >= 1 && s.cluster_m + s.cluster_n <= 3,
          "a cluster must be 1x1, 2x1 or 1x2, not ", s.cluster_m, "x", s.cluster_n);
  const int sure_steps = p.groups.axis == Groups::Axis::kDepth ? 1 : step_count(kernel, p);
  const int max_splits = std::min(kMaxClusterSize / (s.cluster_m * s.cluster_n), sure_steps);
  require(s.splits >= 1 && s.splits <= max_splits, "K can be split 1 to ", max_splits,
          " ways here, not ", s.splits);
  require(s.blocks_per_sm >= 1 && s.blocks_per_sm <= kernel.max_blocks_per_sm, "an SM holds 1 to ",
          kernel.max_blocks_per_sm, " blocks of this kernel, not ", s.blocks_per_sm);

  const int stages = stage_count(kernel, s);
  const int partial_sum_bytes = s.splits > 1 ? kernel.tile_rows * kernel.tile_cols * 4 : 0;
  require(stages >= 2 && stages * kernel.stage_bytes >= partial_sum_bytes,
          "this schedule leaves shared memory for only ", stages, " stages");
  check_tiles(p, s, kernel.tile_rows, kernel.tile_cols);
}

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            const Schedule& schedule, cudaStream_t stream) {
  Params params = make_params(kernel, problem, schedule);
  const int cluster_size = schedule.cluster_m * schedule.cluster_n * schedule.splits;
  // Blocks are persistent, unless K is split: the reduction overwrites the pipeline's stages.
  const int resident = std::max(sm_count() * schedule.blocks_per_sm / cluster_size, 1);
  const int tiles = params.scheduler.count();
  // No more of them than finish in the same number of waves: the others would only draw power, and
  // so lower the clock. With groups the count of tiles is only a bound.
  const int waves = ceil_div(tiles, resident);
  const int clusters = schedule.splits > 1    ? tiles
                       : problem.row_groups() ? std::min(tiles, resident)
                                              : ceil_div(tiles, waves);

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {unsigned(cluster_size), 1, 1};
  const cudaLaunchConfig_t config{dim3(clusters * cluster_size),
                                  dim3(kernel.threads),
                                  size_t(params.scales_offset + kernel.scale_bytes),
                                  stream,
                                  &cluster,
                                  1};
  void* arguments[] = {&params};
  check_cuda(cudaLaunchKernelExC(&config, function, arguments), "launching a GEMM kernel");
}

}  // namespace jaxgemm::sm90
