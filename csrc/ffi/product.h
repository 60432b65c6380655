// Reads one product from a call, which may hold several.
#pragma once

#include <optional>

#include "ffi/call.h"
#include "passes/pieces/pieces.h"
#include "passes/repack/repack.h"
#include "passes/split/route.h"
#include "product/gemm.h"

namespace jaxgemm {

// A symmetric result comes from a kernel that stores each element twice, or else from a pass.
enum class Mirror { kNone, kByKernel, kByPass };

// One product, with what must run before and after it.
struct Gemm {
  Repack a, b;
  GemmProblem problem;
  const GemmKernel& kernel;
  Schedule schedule;
  Mirror mirror;
  std::optional<Pieces> pieces;
  std::optional<split::Route> split_route;

  // If there is a product `before`, its result is this one's first operand. If there is one to
  // `redo`, this one writes the same results, and runs only if the call's condition is set.
  explicit Gemm(const Call& call, const GemmProblem* before = nullptr,
                const GemmProblem* redo = nullptr);

  void launch(cudaStream_t stream) const;

 private:
  void launch_product(cudaStream_t stream) const;
};

// Whether the present part of the call names a kernel.
bool has_product(const Call& call);
void load_product(const Call& call);

const GemmKernel& read_kernel(const Call& call);
Schedule read_schedule(const Call& call);
Fusion read_fusion(const Call& call);
Repack read_repack(const Call& call, const std::string& name);

}  // namespace jaxgemm
