#include "einsum/einsum.h"

#include "ffi/call.h"

namespace jaxgemm {
namespace {

einsum::CoreShape core_of(const Call& call) {
  return {call.integer("uses_mma") != 0, call.integer("core_rows"), call.integer("core_cols")};
}

void prepare_einsum(const Call& call) { einsum::load(call.matrix("a").dtype, core_of(call)); }

void run_einsum(const Call& call) {
  const einsum::Problem problem{
      {call.matrix("a"), call.matrix("b"), call.matrix("out")},
      einsum::parse_axes(call.text("axes")),
      {call.integer("a_run"), call.integer("b_run"), call.integer("out_run")},
      core_of(call),
      call.text("core_order"),
      call.integer("slices"),
      call.integer("parts"),
      call.integer("threads"),
      call.integer("stages"),
      call.integer("blocks")};
  einsum::check(problem);
  einsum::launch(problem, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_einsum_v1, prepare_einsum, run_einsum, "");
