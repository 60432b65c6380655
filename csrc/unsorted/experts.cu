// One kernel runs both products, so the second finds its code in the caches.
#include "formats/blocks.h"
#include "unsorted/across_rows.cuh"
#include "unsorted/along_rows.cuh"
#include "unsorted/store.cuh"

namespace jaxgemm::unsorted {
namespace {

template <class Mainloop>
__global__ void __launch_bounds__(kMaxThreads, 2) experts_kernel(const __grid_constant__ Params p) {
  const Tile tile(p);
  Store store;
  Mainloop::multiply(p, tile, store);
  store.finish(p, tile);
}

using Kernel = void (*)(Params);

template <class Mainloop>
Kernel loaded() {
  return load_kernel<experts_kernel<Mainloop>, Gpu::kHopper>(kMaxSharedBytes);
}

template <bool kInterleaved>
Kernel kernel_for_nibbles(const Projection& w) {
  if (w.values.dtype == DType::kI4)
    return loaded<AlongRows<weights::IntegerRun<4, kInterleaved>, 4>>();
  return w.scales.dtype == DType::kE8M0
             ? loaded<AlongRows<weights::Fp4Run<false, kInterleaved>, 4>>()
             : loaded<AlongRows<weights::Fp4Run<true, kInterleaved>, 4>>();
}

Kernel kernel_for(const Projection& w, bool quantizes) {
  constexpr DType kF16 = DType::kF16;
  switch (w.values.dtype) {
    case DType::kBF16:
      return w.values.row_major() ? loaded<AlongRows<DenseRun, 16>>() : loaded<AcrossRows>();
    case DType::kI8:
      return loaded<AlongRows<weights::IntegerRun<8>, 8>>();
    case DType::kE5M2:
      return loaded<AlongRows<weights::Fp8Run<DType::kE5M2>, 8>>();
    case DType::kE4M3:
      if (w.block_cols < kScaleBlock) return loaded<AlongRows<weights::Fp8Run<DType::kE4M3>, 8>>();
      return quantizes ? loaded<AlongRows<BlockFp8Run<kF16>, 8, kF16>>()
                       : loaded<AlongRows<BlockFp8Run<DType::kBF16>, 8>>();
    default:
      return w.interleaved ? kernel_for_nibbles<true>(w) : kernel_for_nibbles<false>(w);
  }
}

}  // namespace

void load(const Layer& layer) {
  // An SM divides its memory between L1 and shared memory only while it is idle. So the first
  // product must leave room for the second.
  for (const Projection* w : {&layer.up, &layer.down}) {
    check_cuda(cudaFuncSetAttribute(kernel_for(*w, layer.quantizes),
                                    cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "loading a kernel");
  }
}

// Both launches are prepared first, since a second one that comes late cannot start early.
void launch(const Layer& layer, cudaStream_t stream) {
  const std::array<Product, 2> products = products_of(layer, sm_count());
  const Kernel kernels[] = {kernel_for(layer.up, layer.quantizes),
                            kernel_for(layer.down, layer.quantizes)};
  for (int i = 0; i < 2; ++i) {
    const auto& [params, blocks, threads, shared_bytes] = products[i];
    const Start start = params.is_last ? Start::kEarly : Start::kInOrder;
    launch_kernel(kernels[i], {dim3(blocks), threads, stream, shared_bytes, start}, params);
  }
}

}  // namespace jaxgemm::unsorted
