// The scalar family. Each type and way of loading has a kernel of its own.
#pragma once

#include "direct/scalar/gemm_kernel.cuh"

namespace jaxgemm::scalar {

namespace family {

template <int kTileRows, int kTileCols>
struct scalar {
  static_assert(kTileCols == 1);
  static constexpr int kRows = kTileRows;
};

}  // namespace family

template <class Element, int kRows>
auto load(Runs runs) {
  return runs == Runs::kNone ? load_kernel<gemm_kernel<Element, kRows, Runs::kNone>, Gpu::kHopper>()
         : runs == Runs::kOfA
             ? load_kernel<gemm_kernel<Element, kRows, Runs::kOfA>, Gpu::kHopper>()
             : load_kernel<gemm_kernel<Element, kRows, Runs::kOfBoth>, Gpu::kHopper>();
}

template <int kRows>
auto load(DType type, Runs runs) {
  return type == DType::kF64   ? load<double, kRows>(runs)
         : type == DType::kF32 ? load<float, kRows>(runs)
         : type == DType::kF16 ? load<__half, kRows>(runs)
                               : load<__nv_bfloat16, kRows>(runs);
}

template <class Family>
GemmKernel describe_kernel(std::string_view name) {
  return {name, [](const GemmProblem& p, const Schedule& s) { check(p, s, Family::kRows); },
          [] {
            for (const DType type : {DType::kBF16, DType::kF16, DType::kF32, DType::kF64}) {
              for (const Runs runs : {Runs::kNone, Runs::kOfA, Runs::kOfBoth}) {
                load<Family::kRows>(type, runs);
              }
            }
          },
          [](const GemmProblem& p, const Schedule& s, cudaStream_t stream) {
            const Params params(p, s, Family::kRows);
            launch_kernel(load<Family::kRows>(p.a.dtype, runs_of(p)),
                          {dim3(ceil_div(params.tiles * s.splits, kThreads)), kThreads, stream},
                          params);
          }};
}

}  // namespace jaxgemm::scalar
