#include "sm90/params.h"

#include <algorithm>
#include <random>

#include "common/device.h"
#include "sm90/tensor_map.h"

namespace jaxgemm::sm90 {
namespace {

constexpr int kLargestOwnInbox = 16 * 1024;
constexpr int kFewKTiles = 24;
constexpr int kStreamingStages = 4;
constexpr int kSharingStages = 6, kSplitFp8Stages = 4;
constexpr int kComputeBoundSide = 384;
constexpr int kWriteBoundKTiles = 4;
constexpr int64_t kL2Bytes = 48 << 20;

int k_tile_count(const KernelTraits& kernel, const GemmProblem& problem) {
  return ceil_div(problem.k(), kernel.tile_k) * (kernel.step == LayerStep::Kind::kPair ? 2 : 1);
}

// Cuts a schedule down to what the kernel can use. Exported functions keep their schedules, while a
// kernel's k-tile and size may change between releases.
Schedule fitted(const KernelTraits& kernel, const GemmProblem& problem, Schedule schedule) {
  // Stream-K splits K without a cluster.
  schedule.splits =
      kernel.is_stream_k ? 1 : std::min(schedule.splits, k_tile_count(kernel, problem));
  schedule.blocks_per_sm = std::min(schedule.blocks_per_sm, kernel.max_blocks_per_sm);
  return schedule;
}

// How a block's shared memory is divided. The stages get all that nothing else needs.
struct SharedLayout {
  int stages, slots_offset, scales_offset, inbox_offset, bytes;
  bool passes_share_slots;

  SharedLayout(const KernelTraits& kernel, const GemmProblem& problem, const Schedule& schedule) {
    const int splits = schedule.splits, blocks_per_sm = schedule.blocks_per_sm;
    const int k_tiles = k_tile_count(kernel, problem);
    const int fragment_bytes = kernel.tile_rows * kernel.tile_cols * 4 / kernel.fragments;
    const int inbox_bytes = ceil_div(kernel.fragments, splits) * (splits - 1) * fragment_bytes;
    // The blocks of a split K receive each other's partial sums in an inbox. If that does not
    // overlay the stages, they need not wait for each other's mainloops.
    const int own_inbox = inbox_bytes <= kLargestOwnInbox / blocks_per_sm ? inbox_bytes : 0;
    const auto stages_beside = [&](int store_bytes) {
      const int free_bytes = shared_bytes_per_block(blocks_per_sm) - kHeaderBytes - store_bytes -
                             kernel.scale_bytes - own_inbox;
      return std::min(free_bytes / kernel.stage_bytes, kMaxStages) / kernel.slices * kernel.slices;
    };
    // A block with a split K computes only one tile, so its result can leave through the stages.
    const bool borrows = splits > 1 && kernel.has_slots;
    // With a short K most loads miss L2, and one more stage gains more than a slower store loses.
    passes_share_slots =
        !borrows && kernel.has_plain_store() && !kernel.paces &&
        (k_tiles <= kFewKTiles || kernel.ping_pong_consumers > 1 ||
         stages_beside(kernel.store_bytes) < 3) &&
        stages_beside(kernel.store_bytes / kernel.passes) > stages_beside(kernel.store_bytes);
    const int store_bytes =
        borrows ? 0 : kernel.store_bytes / (passes_share_slots ? kernel.passes : 1);
    stages = stages_beside(store_bytes);
    const int stages_end = kHeaderBytes + stages * kernel.stage_bytes;
    slots_offset = borrows ? kHeaderBytes : stages_end;
    scales_offset = stages_end + store_bytes;
    inbox_offset = own_inbox ? scales_offset + kernel.scale_bytes : kHeaderBytes;
    bytes = scales_offset + kernel.scale_bytes + own_inbox;
    require(stages >= 2 * kernel.slices && inbox_offset + inbox_bytes <= bytes,
            "this schedule leaves shared memory for only ", stages, " stages");
  }
};

// TMA's bounds are fixed on the host, but only the device knows a group's. In this view, element
// `begin` of the inner batch level is the operand, moved so that its K starts at `begin`. The
// k-tiles are placed to end where the group does, and TMA reads zeros for what precedes it. The
// view must start inside the operand, because a copy that is wholly out of bounds still touches its
// first address.
Matrix sliding_along_depth(Matrix m) {
  m.inner_stride = m.col_stride = std::max<int64_t>(m.col_stride, m.rows);
  m.inner = m.cols;
  return m;
}

// How the tiles divide an operand's rows.
struct Tiling {
  int rows, tile_rows;
  bool multicast, read_once, in_groups;
};

OperandParams without_loads(const Matrix& m) {
  OperandParams o{};
  o.dtype = m.dtype;
  o.k_major = m.row_major();
  return o;
}

OperandParams make_operand(const KernelTraits& kernel, const Matrix& m, const Tiling& tiling) {
  OperandParams o = without_loads(m);
  o.alone = !tiling.multicast;
  o.moves = {m.outer > 1, m.inner > 1};

  const int element_bytes = ceil_div(bit_width(m.dtype), 8), copiers = tiling.multicast ? 2 : 1;
  const int k_tile_bytes = kernel.tile_k * bit_width(m.dtype) / 8;
  o.row_bytes = std::min(k_tile_bytes, kSmemRowBytes);
  o.row_length = o.row_bytes / element_bytes;
  o.row_length_shift = __builtin_ctz(o.row_length);
  if (!o.k_major) {
    o.box_rows = kernel.tile_k / copiers;
    o.rows_per_k_tile = kernel.tile_k;
    o.slabs = ceil_div(tiling.tile_rows, o.row_length);
    o.slab_bytes = kernel.tile_k * o.row_bytes;
  } else {
    const int rows = tiling.multicast ? round_up(tiling.rows, 16) : tiling.rows;
    o.box_rows = std::min(tiling.tile_rows, rows) / copiers;
    o.edge_box_rows = tiling.in_groups ? o.box_rows / 2 : tiling.rows % o.box_rows;
    o.elements_per_k_tile = k_tile_bytes / element_bytes;
    o.slabs = k_tile_bytes / o.row_bytes;
    o.slab_bytes = tiling.tile_rows * o.row_bytes;
  }
  const int64_t leading_stride = (o.k_major ? m.row_stride : m.col_stride) * bit_width(m.dtype) / 8;
  o.streams =
      tiling.read_once && o.row_bytes == kSmemRowBytes && leading_stride % kSmemRowBytes == 0;
  return o;
}

OperandMaps make_maps(const Matrix& m, const OperandParams& o) {
  const auto map = [&](int box_rows) {
    return box_rows > 0 ? make_tensor_map(m, {box_rows, o.row_bytes}) : CUtensorMap{};
  };
  return {map(o.box_rows), map(o.edge_box_rows)};
}

ScaleParams make_scales(const KernelTraits& kernel, const Matrix& m, const Matrix& of_gate,
                        int block_rows, int block_cols) {
  const int bytes = bit_width(m.dtype) / 8;
  return {m,          of_gate.data, __builtin_ctz(block_rows),
          block_cols, bytes,        kernel.tile_k / block_cols * bytes};
}

GatherParams make_gather(const GemmProblem& p) {
  const Matrix& m = p.gather.side == Gather::Side::kB ? p.b : p.a;
  return {p.gather.indices, static_cast<const char*>(m.data), uint32_t(p.gather.source_rows),
          bit_width(m.dtype) / 8u * (m.row_major() ? m.cols : m.rows)};
}

// Whether the result's memory holds `c`, and adding to it is all that is left of the fusion.
bool accumulates(const KernelTraits& kernel, const GemmProblem& p) {
  const Fusion& f = p.fusion;
  const bool writes_once =
      kernel.tile_cols * sizeof(float) % kSmemRowBytes == 0 && p.row_groups() == 0 && !p.symmetric;
  return f.c.data == p.out.data && p.out.dtype == DType::kF32 && !f.beta && !f.bias &&
         f.activation == Activation::kNone && writes_once;
}

// The copiers move squares of 16-bit numbers. A fusion of only alpha, beta and such a `c` then
// needs no loads by the consumers.
void describe_copiers(const GemmProblem& p, Params& params) {
  const Fusion& f = p.fusion;
  const Box square{kMmaRows, kSmemRowBytes};
  params.store.by_copiers = true;
  params.slot_map = make_tensor_map(p.out, square);
  const bool is_like_result =
      f.c.dtype == p.out.dtype && same_layout(f.c, p.out) && has_aligned_contiguous_rows(f.c);
  params.fuses = f.row_factors || f.col_factors || f.bias || (f.c && !is_like_result) ||
                 f.activation != Activation::kNone;
  params.store.copiers_load_c = f.c && !params.fuses;
  if (params.store.copiers_load_c) params.c_map = make_tensor_map(f.c, square);
}

void describe_result(const KernelTraits& kernel, const GemmProblem& p, Params& params) {
  StoreParams& store = params.store;
  store.dtype = p.out.dtype;
  store.moves_inner = p.out.inner > 1;
  const bool fills_blocks = is_half(p.out.dtype) && params.splits.value() == 1;
  store.use_tma = kernel.has_slots && (!(kernel.swapped || kernel.paces) || fills_blocks) &&
                  !p.row_mask && p.out.row_major() && has_aligned_contiguous_rows(p.out);
  store.adds = store.use_tma && accumulates(kernel, p);
  Fusion fusion = p.fusion;
  if (store.adds) fusion.c = {};
  const Output output(p.out, fusion);
  params.output = kernel.swapped ? output.transposed() : output;
  params.fuses = output.fuses;
  if (!store.use_tma) return;
  if (kernel.has_mirror_copiers && fills_blocks) return describe_copiers(p, params);
  // Evicting the result first pays where writing sets the pace. With a longer K it gains nothing,
  // and can cost 1%.
  store.streams = k_tile_count(kernel, p) <= kWriteBoundKTiles &&
                  p.out.total_rows() * p.n() * bit_width(p.out.dtype) / 8 > kL2Bytes;
  params.slot_map =
      make_tensor_map(p.out, {kernel.swapped ? kernel.tile_rows : kWarpRows, kSmemRowBytes});
  const int wide = wide_slots(kernel.tile_cols);
  store.has_wide_map =
      !kernel.swapped && kernel.has_plain_store() && wide > 1 && p.n() >= kernel.tile_cols;
  if (store.has_wide_map)
    params.wide_map = make_tensor_map(p.out, {kWarpRows, kSmemRowBytes, wide});
}

void describe_step(const GemmProblem& p, StepParams& params) {
  const LayerStep& step = params.step = p.step;
  if (step.gate_a) params.gate_maps[0] = make_maps(step.gate_a, params.a());
  if (step.gate_b) params.gate_maps[1] = make_maps(step.gate_b, params.b());
  const auto map = [&](const Matrix& m) {
    return m && params.store.use_tma ? make_tensor_map(m, {kWarpRows, kSmemRowBytes})
                                     : CUtensorMap{};
  };
  params.g_map = map(step.g);
  params.u_map = map(step.u);
  params.hand_over = HandOver(p.next_weights);
  params.exponentials = p.exponentials;
  params.transposed = p.transposed;
  params.permutation = p.permutation;
  for (int i = 0; i < 2; ++i) params.transposed_maps[i] = map(p.transposed.values[i]);
}

// Whether each tile is a whole product of 16-bit matrices, so that memory alone sets the pace.
bool only_streams(const Params& params) {
  const auto streams = [](const OperandParams& o) { return o.streams && is_half(o.dtype); };
  return streams(params.a()) && streams(params.b()) && !params.is_irregular;
}

// Whether consecutive tiles share an operand that their cluster does not already multicast. They
// share B down a band, and A along a band of one row.
bool gains_from_gpc_order(const KernelTraits& kernel, const GemmProblem& p, const Schedule& s) {
  const bool is_plain = kernel.step == LayerStep::Kind::kNone && !kernel.is_stream_k &&
                        !p.symmetric && !p.row_mask && p.groups.axis == Groups::Axis::kNone;
  return is_plain && p.out.batch_size() == 1 && (s.band > 1 ? s.cluster_m : s.cluster_n) == 1;
}

TileScheduler make_scheduler(const KernelTraits& kernel, const GemmProblem& p,
                             const Schedule& schedule) {
  const int rows = kernel.tile_rows * schedule.cluster_m;
  const int cols = kernel.result_cols() * schedule.cluster_n;
  return p.symmetric ? TileScheduler::of_triangle(p.out, rows, cols, schedule.band)
                     : TileScheduler(p.out, rows, cols, schedule.band, p.row_groups());
}

StepParams make_params(const KernelTraits& kernel, const GemmProblem& p, const Schedule& schedule,
                       const SharedLayout& shared) {
  const auto view = [&](const Matrix& m) {
    return p.groups.axis == Groups::Axis::kDepth ? sliding_along_depth(m) : m;
  };
  const int span_rows = kernel.tile_rows * schedule.cluster_m;
  const int span_cols = kernel.result_cols() * schedule.cluster_n;
  const auto unshared = [&](const Matrix& m) { return m.batch_size() == p.out.batch_size(); };
  StepParams params{};
  params.operands[0] =
      p.gather.side == Gather::Side::kA
          ? without_loads(p.a)
          : make_operand(kernel, view(p.a),
                         {p.m(), kernel.tile_rows, schedule.cluster_n == 2,
                          p.n() <= span_cols && unshared(p.a), p.row_groups() > 0});
  params.operands[1] = !kernel.loads_b || p.gather.side == Gather::Side::kB
                           ? without_loads(p.b)
                           : make_operand(kernel, view(p.b),
                                          {p.n(), kernel.result_cols(), schedule.cluster_m == 2,
                                           p.m() <= span_rows && unshared(p.b), false});
  params.maps[0] = make_maps(view(p.a), params.a());
  params.maps[1] = make_maps(view(p.b), params.b());
  params.splits = Divisor(schedule.splits);
  describe_result(kernel, p, params);
  describe_step(p, params);
  params.a_scales = make_scales(kernel, p.a_scales, p.step.gate_a_scales, 1, kScaleBlock);
  params.b_scales =
      make_scales(kernel, p.b_scales, p.step.gate_scales, p.b_scale_rows, p.b_scale_cols);
  params.b_zero_points =
      make_scales(kernel, p.b_zero_points, p.step.gate_zero_points, 1, p.b_scale_cols);
  params.skewed_b = p.b;
  params.gather = make_gather(p);
  params.b_interleaved = p.b_interleaved;
  params.scheduler = make_scheduler(kernel, p, schedule);
  params.groups = p.groups;
  params.guard = p.guard;
  params.condition = p.condition;
  params.has_successor = p.has_successor;
  params.is_independent = p.is_independent;
  params.row_mask = p.row_mask;
  params.is_irregular = p.row_mask || p.groups.axis != Groups::Axis::kNone;
  params.rows = p.m();
  params.cols = p.n();
  params.cluster_m = schedule.cluster_m;
  params.cluster_n = schedule.cluster_n;
  params.k_tiles = k_tile_count(kernel, p);
  params.store.passes_share_slots = shared.passes_share_slots;
  params.stages = shared.stages;
  params.slots_offset = shared.slots_offset;
  params.scales_offset = shared.scales_offset;
  params.inbox_offset = shared.inbox_offset;
  return params;
}

// Stream-K's workspace holds this many floats for each block.
int workspace_per_block(const KernelTraits& kernel) {
  return kernel.tile_rows * kernel.tile_cols + 2 * StreamKParams::kFlagsPerBlock;
}

void check_stream_k(const KernelTraits& kernel, const GemmProblem& p, const Schedule& s) {
  const Matrix& w = p.partial_sums;
  require(bool(w) == (kernel.is_stream_k && s.splits > 1),
          "partial_sums are for a stream-K kernel that splits K, and it needs them");
  if (!w) return;
  const int cluster_size = s.cluster_m * s.cluster_n;
  require(cluster_size <= 2 && p.groups.axis == Groups::Axis::kNone && !p.row_mask,
          "stream-K takes clusters of at most 2 blocks, no groups and no row mask");
  require(w.dtype == DType::kF32 && w.batch_size() == 1 && w.row_major() &&
              w.cols == workspace_per_block(kernel) && w.rows >= cluster_size &&
              w.rows <= StreamK::kMaxClusters,
          "partial_sums ", w, " must have a row of ", workspace_per_block(kernel),
          " f32 for each block");
}

// With a workspace, its size and not the GPU's sets the number of blocks. So an exported function
// gives the same bits on every card.
StreamKParams make_stream_k(const KernelTraits& kernel, const GemmProblem& p, int tiles,
                            int cluster_size, int parts) {
  static const uint64_t token = [] {
    std::random_device source;
    return uint64_t{source()} << 32 | source();
  }();
  const Matrix& w = p.partial_sums;
  const int k_tiles = k_tile_count(kernel, p);
  if (!w) return {StreamK(tiles, k_tiles, tiles, 1), nullptr, nullptr, 0};
  float* flags = w.at<float>({}) + int64_t{w.rows} * kernel.tile_rows * kernel.tile_cols;
  return {StreamK(tiles, k_tiles, w.rows / cluster_size, parts), static_cast<float4*>(w.data),
          reinterpret_cast<uint64_t*>(flags), token};
}

}  // namespace

void check_schedule(const KernelTraits& kernel, const GemmProblem& p, const Schedule& s) {
  for (const Matrix* operand : {&p.a, &p.b}) {
    require(has_aligned_contiguous_rows(*operand) || (operand == &p.b && !kernel.loads_b),
            "TMA cannot address the operand ", *operand,
            ": its contiguous axis must be padded to a multiple of 16 bytes");
  }
  require(kernel.swapped || !kernel.has_slots || p.out.row_major() || p.n() == 1,
          "the rows of the result must be contiguous");
  require(s.cluster_m >= 1 && s.cluster_n >= 1 && s.cluster_m <= 2 && s.cluster_n <= 2,
          "a cluster has 1 or 2 blocks each way, not ", s.cluster_m, "x", s.cluster_n);
  require(p.gather.side == Gather::Side::kNone ||
              (p.gather.side == Gather::Side::kA ? s.cluster_n : s.cluster_m) == 1,
          "blocks cannot share a gathered operand");
  const bool loads_into_slots = p.transposed.values[0] || kernel.step == LayerStep::Kind::kResidual;
  const int max_splits = kernel.is_stream_k ? StreamK::kMaxParts
                         : p.groups.divide_depth() || kernel.ping_pong_consumers > 1 ||
                                 kernel.paces || p.step.gate_a || loads_into_slots
                             ? 1
                             : kMaxClusterSize / (s.cluster_m * s.cluster_n);
  require(s.splits >= 1 && s.splits <= max_splits, "K can be split 1 to ", max_splits,
          " ways here, not ", s.splits);
  check_stream_k(kernel, p, s);
  require(s.blocks_per_sm >= 1 && s.blocks_per_sm <= 2, "an SM holds 1 or 2 blocks, not ",
          s.blocks_per_sm);
  require(!(kernel.swapped && p.step.gate_fusion.row_factors),
          "this kernel's gate takes no factors of a");
  require(!p.step.out_scales || kernel.step != LayerStep::Kind::kGate ||
              (!kernel.swapped && kernel.result_cols() == kScaleBlock),
          "this kernel cannot quantize its result");
  SharedLayout(kernel, p, fitted(kernel, p, s));
  check_tiles(p, s, kernel.tile_rows, kernel.result_cols());
}

void launch(const void* function, const KernelTraits& kernel, const GemmProblem& problem,
            Schedule schedule, cudaStream_t stream) {
  const int parts = schedule.splits;
  schedule = fitted(kernel, problem, schedule);
  const int cluster_size = schedule.cluster_m * schedule.cluster_n * schedule.splits;
  // Blocks are persistent, with two exceptions. With a split K, a block's inbox serves only one
  // tile. With four blocks in a cluster, the number of clusters that fit differs from card to card.
  const bool is_persistent = schedule.splits == 1 && cluster_size <= 2;
  const int resident = std::max(sm_count() * schedule.blocks_per_sm / cluster_size, 1);
  const int tiles = make_scheduler(kernel, problem, schedule).count();
  // Launch the fewest clusters that finish in the same number of waves. More would only draw power,
  // and so lower the clock. With groups, the count of tiles is only a bound.
  const int waves = ceil_div(tiles, resident);
  const StreamKParams stream_k = make_stream_k(kernel, problem, tiles, cluster_size, parts);
  const int clusters = stream_k.schedule.parts() > 1 ? stream_k.schedule.clusters()
                       : !is_persistent              ? tiles
                       : problem.row_groups()        ? std::min(tiles, resident)
                                                     : ceil_div(tiles, waves);
  const SharedLayout shared(kernel, problem, schedule);
  StepParams params = make_params(kernel, problem, schedule, shared);
  params.stream_k = stream_k;
  if (cluster_size == GpcOrder::kClusterSize && clusters <= GpcOrder::kSms / cluster_size &&
      sm_count() == GpcOrder::kSms && schedule.blocks_per_sm == 1 &&
      gains_from_gpc_order(kernel, problem, schedule)) {
    params.gpc_order = GpcOrder(clusters);
  }
  // Once every SM streams, a few stages keep memory busy, and more only slow it down.
  if (waves > 1 && is_persistent && only_streams(params)) {
    params.stages = std::min(params.stages, kStreamingStages * kernel.slices);
  }
  // A short ring keeps the blocks that read the same cache lines close together in time. Where L2
  // sets the pace, and not memory, that gains up to 15%.
  if (waves == 1 && kernel.has_slots && !params.is_irregular &&
      std::min(problem.m(), problem.n()) >= kComputeBoundSide) {
    const bool is_split_fp8 = is_fp8(problem.a.dtype) && schedule.splits > 1;
    params.stages = std::min(params.stages, is_split_fp8 ? kSplitFp8Stages : kSharingStages);
  }

  params.head_start = HeadStart(problem, clusters * cluster_size);
  void* arguments[] = {&params};
  launch_function(function,
                  {dim3(clusters * cluster_size), kernel.threads, stream, shared.bytes,
                   problem.start(), cluster_size},
                  arguments);
}

}  // namespace jaxgemm::sm90
