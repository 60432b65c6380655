#include "passes/axpy/axpy.h"

#include "ffi/call.h"

namespace jaxgemm {
namespace {

void prepare_axpy(const Call& call) { load_axpy(call.matrix("out").dtype); }

void run_axpy(const Call& call) {
  const Axpy problem{call.matrix("alpha"), call.matrix("x"), call.matrix("y"), call.matrix("out")};
  check_axpy(problem);
  launch_axpy(problem, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_axpy_v1, prepare_axpy, run_axpy, "y");
