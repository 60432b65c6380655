// The handlers of single products.
#include "ffi/product.h"
#include "passes/mx/route.h"

namespace jaxgemm {
namespace {

// A product of widened weights comes with a second one, of the original weights, which runs if the
// widening was inexact.
constexpr std::string_view kExact = "exact_";

void load_gemm(const Call& call) {
  load_product(call);
  const Call::Part part(call, kExact);
  if (has_product(call)) load_product(call);
}

void run_gemm(const Call& call) {
  Gemm gemm(call);
  const Call::Part part(call, kExact);
  const auto exact =
      has_product(call) ? std::optional(Gemm(call, nullptr, &gemm.problem)) : std::nullopt;
  gemm.problem.has_successor = exact.has_value();
  gemm.launch(call.stream());
  if (exact) exact->launch(call.stream());
}

mx::Operand read_mx_operand(const Call& call, const std::string& name, const Repack& values) {
  return {values.target,
          call.matrix(name + "_scales"),
          call.matrix(name + "_shifted"),
          call.matrix(name + "_factors"),
          call.matrix(name + "_bounds"),
          call.matrix(name + "_decoded")};
}

mx::Product read_mx_product(const Call& call, std::string_view prefix) {
  const Call::Part part(call, prefix);
  return {read_kernel(call), read_schedule(call)};
}

void load_mx_gemm(const Call& call) {
  read_kernel(call).load();
  mx::load_route();
  const Call::Part part(call, kExact);
  read_kernel(call).load();
}

void run_mx_gemm(const Call& call) {
  const Repack a = read_repack(call, "a"), b = read_repack(call, "b");
  const Matrix out = call.matrix("out");
  const int words_per_matrix = ceil_div(out.rows, RowMask::kRowsPerWord);
  const mx::Route route{
      read_mx_operand(call, "a", a),
      read_mx_operand(call, "b", b),
      out,
      read_fusion(call),
      {call.words("any_redone", 1), call.words("redone", out.batch_size() * words_per_matrix),
       words_per_matrix},
      read_mx_product(call, ""),
      read_mx_product(call, kExact)};
  mx::check_route(route);
  launch_repack(a, b, call.stream());
  mx::launch_route(route, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_gemm_v1, load_gemm, run_gemm, "c");
// The repair reads `c` after the product has written the result, so those may not share memory.
JAXGEMM_HANDLER(jaxgemm_split_gemm_v1, load_gemm, run_gemm, "");
JAXGEMM_HANDLER(jaxgemm_mx_gemm_v1, load_mx_gemm, run_mx_gemm, "");
