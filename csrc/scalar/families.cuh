// The scalar family. Each type has a kernel of its own.
#pragma once

#include "scalar/gemm_kernel.cuh"

namespace jaxgemm::scalar {

namespace family {

template <int kTileRows, int kTileCols>
struct scalar {
  static_assert(kTileCols == 1);
  static constexpr int kRows = kTileRows;
};

}  // namespace family

template <int kRows>
auto load(DType type) {
  return type == DType::kF64   ? load_kernel<gemm_kernel<double, kRows>, Gpu::kHopper>()
         : type == DType::kF32 ? load_kernel<gemm_kernel<float, kRows>, Gpu::kHopper>()
         : type == DType::kF16 ? load_kernel<gemm_kernel<__half, kRows>, Gpu::kHopper>()
                               : load_kernel<gemm_kernel<__nv_bfloat16, kRows>, Gpu::kHopper>();
}

template <class Family>
GemmKernel describe_kernel(std::string_view name) {
  return {name, [](const GemmProblem& p, const Schedule& s) { check(p, s, Family::kRows); },
          [] {
            for (const DType type : {DType::kBF16, DType::kF16, DType::kF32, DType::kF64}) {
              load<Family::kRows>(type);
            }
          },
          [](const GemmProblem& p, const Schedule& s, cudaStream_t stream) {
            const Params params(p, s, Family::kRows);
            launch_kernel(load<Family::kRows>(p.a.dtype),
                          {dim3(ceil_div(params.tiles * s.splits, kThreads)), kThreads, stream},
                          params);
          }};
}

}  // namespace jaxgemm::scalar
