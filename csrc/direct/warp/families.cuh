// The warp family. Each type and pair of layouts has a kernel of its own.
#pragma once

#include "direct/warp/gemm_kernel.cuh"

namespace jaxgemm::warp {

namespace family {

template <int kRows, int kCols>
using warp = Shape<kRows, kCols>;

}  // namespace family

template <class Shape, DType kType>
auto load(bool a_is_mn_major, bool b_is_mn_major) {
  if (a_is_mn_major) {
    return b_is_mn_major ? load_kernel<gemm_kernel<Shape, kType, true, true>, Gpu::kHopper>()
                         : load_kernel<gemm_kernel<Shape, kType, true, false>, Gpu::kHopper>();
  }
  return b_is_mn_major ? load_kernel<gemm_kernel<Shape, kType, false, true>, Gpu::kHopper>()
                       : load_kernel<gemm_kernel<Shape, kType, false, false>, Gpu::kHopper>();
}

template <class Shape>
auto load(DType type, bool a_is_mn_major, bool b_is_mn_major) {
  return (type == DType::kF32   ? load<Shape, DType::kF32>
          : type == DType::kF16 ? load<Shape, DType::kF16>
                                : load<Shape, DType::kBF16>)(a_is_mn_major, b_is_mn_major);
}

template <class Shape>
GemmKernel describe_kernel(std::string_view name) {
  return {name,
          [](const GemmProblem& p, const Schedule& s) { check(p, s, Shape::kRows, Shape::kCols); },
          [] {
            for (const DType type : {DType::kBF16, DType::kF16, DType::kF32}) {
              for (int layouts = 0; layouts < 4; ++layouts) {
                load<Shape>(type, layouts & 1, layouts & 2);
              }
            }
          },
          [](const GemmProblem& p, const Schedule&, cudaStream_t stream) {
            const Params params(p, Shape::kRows, Shape::kCols);
            launch_kernel(
                load<Shape>(p.a.dtype, !direct::is_k_major(p.a), !direct::is_k_major(p.b)),
                {dim3(ceil_div(params.tiles, kWarps)), kWarps * kWarpSize, stream}, params);
          }};
}

}  // namespace jaxgemm::warp
