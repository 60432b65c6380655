// The products. Target and attribute names are stored in exported functions: a change that an old
// call would not survive needs a new target.
#include "common/gemm.h"

#include "ffi/call.h"
#include "mx/route.h"

namespace jaxgemm {
namespace {

// A call that launches several products tells their attributes apart by a prefix.
const GemmKernel& read_kernel(const Call& call, const std::string& prefix = "") {
  return find_gemm_kernel(call.text(prefix + "kernel"));
}

Schedule read_schedule(const Call& call, const std::string& prefix = "") {
  const auto read = [&](const char* name) { return call.integer(prefix + name); };
  return {read("cluster_m"), read("cluster_n"),   read("splits"),
          read("band"),      read("store_slots"), read("blocks_per_sm")};
}

void load_gemm(const Call& call) { read_kernel(call).load(); }

void run_gemm(const Call& call) {
  GemmProblem problem;
  problem.a = call.matrix("a");
  problem.b = call.matrix("b");
  problem.out = call.matrix("out");
  problem.a_scales = call.optional_matrix("a_scales");
  problem.b_scales = call.optional_matrix("b_scales");
  if (problem.b_scales) problem.b_scale_rows = call.integer("b_scale_rows");
  problem.a_factors = call.optional_matrix("a_factors");
  problem.b_factors = call.optional_matrix("b_factors");

  const GemmKernel& kernel = read_kernel(call);
  const Schedule schedule = read_schedule(call);
  kernel.check(problem, schedule);
  kernel.launch(problem, schedule, call.stream());
}

mx::Operand read_mx_operand(const Call& call, const std::string& name) {
  return {call.matrix(name),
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
  const Matrix out = call.matrix("out");
  const int words_per_member = ceil_div(out.rows, RowMask::kRowsPerWord);
  const mx::Route route{
      read_mx_operand(call, "a"),
      read_mx_operand(call, "b"),
      out,
      {call.words("any_redone", 1), call.words("redone", out.batch_size() * words_per_member),
       words_per_member},
      {read_kernel(call), read_schedule(call)},
      {read_kernel(call, "exact_"), read_schedule(call, "exact_")}};
  mx::check_route(route);
  mx::launch_route(route, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_gemm_v1, jaxgemm::load_gemm, jaxgemm::run_gemm);
JAXGEMM_HANDLER(jaxgemm_mx_gemm_v1, jaxgemm::load_mx_gemm, jaxgemm::run_mx_gemm);
