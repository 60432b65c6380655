// The families for small matrices. Each type has a kernel of its own.
#pragma once

#include "direct/small/cuda_cores.cuh"
#include "direct/small/gemm_kernel.cuh"
#include "direct/small/tensor_cores.cuh"

namespace jaxgemm::small {

// A kernel's name stands for one of these for each type that it takes.
template <class... Cores>
struct Variants {
  template <class F>
  static void for_each(F&& visit) {
    (visit(Cores{}), ...);
  }
};

namespace family {

template <int kRows, int kCols>
using small = Variants<TensorCores<__nv_bfloat16, kRows, kCols>, TensorCores<__half, kRows, kCols>,
                       TensorCores<float, kRows, kCols>>;

template <int kRows, int kCols>
using small_f64 = Variants<TensorCores<double, kRows, kCols>>;

template <int kRows, int kCols>
using small_f32 = Variants<TensorCores<float, kRows, kCols, true>>;

template <int kRows, int kCols>
using tiny = Variants<CudaCores<__nv_bfloat16, kRows, kCols>, CudaCores<__half, kRows, kCols>,
                      CudaCores<float, kRows, kCols>, CudaCores<double, kRows, kCols>>;

}  // namespace family

template <class Cores>
auto load(Cores, bool is_plain) {
  return is_plain ? load_kernel<plain_gemm_kernel<Cores>>(INT32_MAX)
                  : load_kernel<gemm_kernel<Cores>>(INT32_MAX);
}

// Calls `body` with the variant for the problem's operands.
template <class Family, class F>
void with_variant(const GemmProblem& p, F&& body) {
  bool found = false;
  Family::for_each([&](auto cores) {
    if (kTypeOf<typename decltype(cores)::Element> != multiplied_type(p)) return;
    found = true;
    body(cores);
  });
  require(found, "this kernel does not multiply ", p.a, " by ", p.b);
}

template <class Family>
GemmKernel describe_kernel(std::string_view name) {
  return {name,
          [](const GemmProblem& p, const Schedule& s) {
            with_variant<Family>(p, [&](auto cores) { check(p, s, cores.kTile); });
          },
          [] { Family::for_each([](auto cores) { load(cores, false), load(cores, true); }); },
          [](const GemmProblem& p, const Schedule& s, cudaStream_t stream) {
            with_variant<Family>(p, [&](auto cores) {
              const Plan plan(p, s, cores.kTile);
              launch_kernel(load(cores, plan.is_plain),
                            {dim3(plan.blocks), plan.threads, stream, plan.shared_bytes},
                            plan.params);
            });
          }};
}

}  // namespace jaxgemm::small
