// The products. Target and attribute names are stored in exported functions: a change that an old
// call would not survive needs a new target.
#include "product/gemm.h"

#include "ffi/call.h"
#include "passes/mx/route.h"
#include "passes/repack/repack.h"

namespace jaxgemm {
namespace {

// A call that launches several products tells their attributes apart by a prefix.
const GemmKernel& read_kernel(const Call& call, const std::string& prefix = "") {
  return find_gemm_kernel(call.text(prefix + "kernel"));
}

Schedule read_schedule(const Call& call, const std::string& prefix = "") {
  const auto read = [&](const char* name) { return call.integer(prefix + name); };
  return {read("cluster_m"), read("cluster_n"), read("splits"), read("band"),
          read("blocks_per_sm")};
}

Fusion read_fusion(const Call& call) {
  Fusion fusion;
  fusion.alpha = call.optional_matrix("alpha");
  fusion.beta = call.optional_matrix("beta");
  fusion.c = call.optional_matrix("c");
  fusion.bias = call.optional_matrix("bias");
  fusion.activation = call.option<Activation>("activation", {"none", "relu", "gelu", "silu"});
  return fusion;
}

Groups read_groups(const Call& call, const GemmProblem& p) {
  const auto axis = call.option<Groups::Axis>("grouped_axis", {"none", "rows", "depth"});
  if (axis == Groups::Axis::kNone) return {};
  const Matrix sizes = call.matrix("group_sizes");
  require(sizes.dtype == DType::kI32 && (sizes.outer == 1 || sizes.outer == p.out.outer) &&
              sizes.inner == 1 && sizes.rows == 1 && sizes.col_stride <= 1,
          "group_sizes ", sizes, " must be one row of i32 for each outer member of ", p.out);
  return {axis, static_cast<const int32_t*>(sizes.data), sizes.cols,
          axis == Groups::Axis::kRows ? p.m() : p.k(), sizes.outer_stride};
}

// Prepared FP4 travels as int4 too, so an attribute marks the real thing.
Matrix read_values(const Call& call, const std::string& operand, const std::string& suffix = "") {
  Matrix values = call.matrix(operand + suffix);
  if (call.attribute_or(operand + "_is_int4", 0)) {
    require(values.dtype == DType::kE2M1, "'", operand, suffix, "' must be int4, not ", values);
    values.dtype = DType::kI4;
  }
  return values;
}

// An operand comes as it is, or as a source with workspace to repack it into.
Repack read_repack(const Call& call, const std::string& name) {
  const std::string prefix = name + "_source";
  if (!call.optional_matrix(prefix)) return {{}, read_values(call, name), {}};
  const Matrix scales = call.optional_matrix(prefix + "_scales");
  Repack repack{read_values(call, name, "_source"),
                scales ? call.matrix(name + "_repacked") : read_values(call, name, "_repacked"),
                scales};
  if (scales) {
    repack.block_rows = call.integer(prefix + "_block_rows");
    repack.block_cols = call.integer(prefix + "_block_cols");
    repack.interleaved = call.integer(prefix + "_interleaved");
    repack.zero_points = call.optional_matrix(prefix + "_zero_points");
  }
  check_repack(repack);
  return repack;
}

void load_gemm(const Call& call) {
  read_kernel(call).load();
  if (call.optional_matrix("a_source") || call.optional_matrix("b_source")) load_repack();
}

void run_gemm(const Call& call) {
  const Repack a = read_repack(call, "a"), b = read_repack(call, "b");
  GemmProblem problem;
  problem.a = a.operand();
  problem.b = b.operand();
  problem.awaits_a = bool(a);
  problem.awaits_b = bool(b);
  problem.out = call.matrix("out");
  problem.a_scales = call.optional_matrix("a_scales");
  problem.a_scale_cols = call.attribute_or("a_scale_cols", kScaleBlock);
  problem.b_scales = call.optional_matrix("b_scales");
  if (problem.b_scales) {
    problem.b_scale_rows = call.integer("b_scale_rows");
    problem.b_scale_cols = call.integer("b_scale_cols");
    problem.b_zero_points = call.optional_matrix("b_zero_points");
  }
  problem.b_interleaved = call.attribute_or("b_interleaved", 0);
  problem.fusion = read_fusion(call);
  problem.fusion.row_factors = call.optional_matrix("a_factors");
  problem.fusion.col_factors = call.optional_matrix("b_factors").transposed();
  problem.groups = read_groups(call, problem);

  const GemmKernel& kernel = read_kernel(call);
  const Schedule schedule = read_schedule(call);
  kernel.check(problem, schedule);
  launch_repack(a, b, call.stream());
  kernel.launch(problem, schedule, call.stream());
}

mx::Operand read_mx_operand(const Call& call, const std::string& name, const Repack& values) {
  return {values.target,
          call.matrix(name + "_scales"),
          call.matrix(name + "_shifted"),
          call.matrix(name + "_factors"),
          call.matrix(name + "_bounds"),
          call.matrix(name + "_decoded")};
}

void load_mx_gemm(const Call& call) {
  read_kernel(call).load();
  read_kernel(call, "exact_").load();
  mx::load_route();
}

void run_mx_gemm(const Call& call) {
  const Repack a = read_repack(call, "a"), b = read_repack(call, "b");
  const Matrix out = call.matrix("out");
  const int words_per_member = ceil_div(out.rows, RowMask::kRowsPerWord);
  const mx::Route route{
      read_mx_operand(call, "a", a),
      read_mx_operand(call, "b", b),
      out,
      read_fusion(call),
      {call.words("any_redone", 1), call.words("redone", out.batch_size() * words_per_member),
       words_per_member},
      {read_kernel(call), read_schedule(call)},
      {read_kernel(call, "exact_"), read_schedule(call, "exact_")}};
  mx::check_route(route);
  launch_repack(a, b, call.stream());
  mx::launch_route(route, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_gemm_v1, load_gemm, run_gemm, "c");
JAXGEMM_HANDLER(jaxgemm_mx_gemm_v1, load_mx_gemm, run_mx_gemm, "");
