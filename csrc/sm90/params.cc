#include "sm90/params.h"

#include <algorithm>

#include "common/device.h"
#include "sm90/tensor_map.h"

namespace jaxgemm::sm90 {
namespace {

// Leaves room to step past the last tile, and to multiply a step by a split, in 32 bits.
constexpr int64_t kMaxTiles = int64_t{1} << 30;

int step_count(const GemmProblem& problem) {
  return ceil_div(problem.k(), kLineBytes * 8 / bit_width(problem.a.dtype));
}

int slot_bytes(const KernelTraits& kernel, const Schedule& schedule) {
  return kernel.consumer_warps * schedule.store_slots * kSlotBytes;
}

// The pipeline gets all the shared memory that nothing else needs.
int stage_count(const KernelTraits& kernel, const Schedule& schedule) {
  const int free_bytes = shared_bytes_per_block(schedule.blocks_per_sm) - kBarrierBytes -
                         slot_bytes(kernel, schedule) - kernel.scale_bytes;
  return std::min(free_bytes / kernel.stage_bytes, kMaxStages);
}

OperandParams make_operand(const Matrix& m, int tile_rows, bool multicast) {
  // A short operand leaves the rest of its stage stale. That reaches only rows never stored.
  const int rows = std::min(tile_rows, round_up(m.rows, kFragmentRows));
  const bool mn_major = !m.row_major();
  const int lines = (mn_major ? kSlabRows : rows) / (multicast ? 2 : 1);
  return {make_tensor_map(m, lines),
          m.dtype,
          mn_major,
          multicast,
          lines,
          mn_major ? ceil_div(rows, kSlabRows) : 1,
          {m.outer > 1, m.inner > 1}};
}

int bytes_per_step(const OperandParams& operand) {
  return operand.slabs * operand.lines * (operand.multicast ? 2 : 1) * kLineBytes;
}

EpilogueParams make_epilogue(const GemmProblem& p, const Schedule& schedule) {
  const bool use_tma = !p.row_mask && p.out.row_major() && tma_can_address(p.out);
  return {use_tma ? make_tensor_map(p.out, kFragmentRows) : CUtensorMap{},
          p.out,
          p.a_factors,
          p.b_factors,
          p.row_mask,
          use_tma,
          schedule.store_slots};
}

Params make_params(const KernelTraits& kernel, const GemmProblem& p, const Schedule& schedule) {
  Params params;
  params.a = make_operand(p.a, kernel.tile_rows, schedule.cluster_n == 2);
  params.b = make_operand(p.b, kernel.tile_cols, schedule.cluster_m == 2);
  params.epilogue = make_epilogue(p, schedule);
  params.a_scales = {p.a_scales, 0};
  params.b_scales = {p.b_scales, __builtin_ctz(p.b_scale_rows)};
  params.scheduler = TileScheduler(p.out, kernel.tile_rows * schedule.cluster_m,
                                   kernel.tile_cols * schedule.cluster_n, schedule.band);
  params.splits = Divisor(schedule.splits);
  params.cluster_m = schedule.cluster_m;
  params.cluster_n = schedule.cluster_n;
  params.steps = step_count(p);
  params.stages = stage_count(kernel, schedule);
  params.bytes_per_step = bytes_per_step(params.a) + bytes_per_step(params.b);
  params.slots_offset = kBarrierBytes + params.stages * kernel.stage_bytes;
  params.scales_offset = params.slots_offset + slot_bytes(kernel, schedule);
  return params;
}

}  // namespace

void check_schedule(const KernelTraits& kernel, const GemmProblem& p, const Schedule& s) {
  for (const Matrix* operand : {&p.a, &p.b}) {
    require(tma_can_address(*operand), "TMA cannot address the operand ", *operand,
            ": its contiguous axis must be padded to a multiple of 16 bytes");
  }
  require(s.cluster_m >= 1 && s.cluster_n >= 1 && s.cluster_m + s.cluster_n <= 3,
          "a cluster must be 1x1, 2x1 or 1x2, not ", s.cluster_m, "x", s.cluster_n);
  const int max_splits = std::min(kMaxClusterSize / (s.cluster_m * s.cluster_n), step_count(p));
  require(s.splits >= 1 && s.splits <= max_splits, "K can be split 1 to ", max_splits,
          " ways here, not ", s.splits);
  require(s.band >= 1, "a band needs at least one row of tiles, not ", s.band);
  require(s.store_slots >= 1 && s.store_slots <= kMaxStoreSlots, "a warp has 1 to ", kMaxStoreSlots,
          " store slots, not ", s.store_slots);
  require(s.blocks_per_sm >= 1 && s.blocks_per_sm <= kernel.max_blocks_per_sm, "an SM holds 1 to ",
          kernel.max_blocks_per_sm, " blocks of this kernel, not ", s.blocks_per_sm);

  const int stages = stage_count(kernel, s);
  const int partial_sum_bytes = s.splits > 1 ? kernel.tile_rows * kernel.tile_cols * 4 : 0;
  require(stages >= 2 && stages * kernel.stage_bytes >= partial_sum_bytes,
          "this schedule leaves shared memory for only ", stages, " stages");
  const int64_t tiles = TileScheduler::count(p.out, kernel.tile_rows, kernel.tile_cols) * s.splits;
  require(tiles <= kMaxTiles, "the result ", p.out, " has ", tiles, " tiles, over the limit of ",
          kMaxTiles, ": split the batch");
}

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            const Schedule& schedule, cudaStream_t stream) {
  Params params = make_params(kernel, problem, schedule);
  const int cluster_size = schedule.cluster_m * schedule.cluster_n * schedule.splits;
  // Blocks are persistent, unless K is split: the reduction overwrites the pipeline's stages.
  const int resident = std::max(sm_count() * schedule.blocks_per_sm / cluster_size, 1);
  const int tiles = params.scheduler.count();
  const int clusters = schedule.splits > 1 ? tiles : std::min(tiles, resident);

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
