// The kernel for batches of small matrices, whose speed is that of memory.
//
// A block copies whole runs of its operands into shared memory as they are stored, multiplies them
// there, and stores whole runs of the result. So global memory sees only full, contiguous accesses,
// whatever the matrices' sizes, alignment and layout.
#pragma once

#include "direct/small/decode.cuh"

namespace jaxgemm::small {

template <class Cores>
constexpr bool kDecodes =
    Cores::kTile.on_tensor_cores && std::is_same_v<typename Cores::Element, __nv_bfloat16>;

// A window that moves along every axis, the epilogue and decoding take more registers.
template <class Cores>
constexpr int kGeneralRegisters = Cores::kRegisters + (kDecodes<Cores> ? 24 : 16);

JAXGEMM_DEVICE void await_boxes() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// A block has one stage, and so waits for its loads while the SM's other blocks multiply. It takes
// several windows only if they share a box, which it then loads once.
template <class Cores>
__global__ void __maxnreg__(kGeneralRegisters<Cores>)
    gemm_kernel(const __grid_constant__ Params params) {
  const WindowGrid& grid = params.grid;
  int index = blockIdx.x, k = 0;
#pragma unroll 1
  do {
    const Window w = grid.at(index, k);
    const bool is_last_part = w.extent[kDepth] == grid.sizes[kDepth] - k;
#pragma unroll 1
    for (int i = 0; i < (is_last_part ? params.input_count : params.terms.first); ++i) {
      if (index == blockIdx.x || !params.inputs[i].is_constant)
        Copy<Loading>(params.inputs[i], w).run();
    }
    await_boxes();
    if (kDecodes<Cores> && __builtin_expect(params.encodings[0] || params.encodings[1], false)) {
      decode_operands(params, w);
      __syncthreads();
    }
    Cores::template multiply<false>(params, w, is_last_part, [] {});
    __syncthreads();
    if (is_last_part) Copy<Storing>(params.out, w).run();
    index += is_last_part ? gridDim.x : 0;
    k = is_last_part ? 0 : k + w.extent[kDepth];
  } while (index < grid.count);
}

// The same for a plain product: see `Plan::is_plain`. An SM has time for only some five
// instructions a byte, and the kernel above spends a third of those on what a plain product does
// not need.
template <class Cores>
__global__ void __maxnreg__(Cores::kRegisters)
    plain_gemm_kernel(const __grid_constant__ Params params) {
  const Window w = params.grid.whole_matrices(blockIdx.x);
  Copy<Loading>(params.operands[0], w).run();
  Copy<Loading>(params.operands[1], w).run();
  Cores::template multiply<true>(params, w, true, await_boxes);
  __syncthreads();
  Copy<Storing>(params.out, w).run();
}

}  // namespace jaxgemm::small
