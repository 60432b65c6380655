// The mainloop for bf16 weights that are stored `[in, out]`, on the CUDA cores.
//
// A thread keeps to one unit, which is eight rows of one half, and takes two elements of K at each
// step. The block's rows of the input wait in shared memory.
#pragma once

#include "common/convert.cuh"
#include "unsorted/ring.cuh"
#include "unsorted/store.cuh"

namespace jaxgemm::unsorted {

class AcrossRows {
  static constexpr int kLength = kUnitBytes / 2;

 public:
  static JAXGEMM_DEVICE void multiply(const Params& p, const Tile& tile, Store& store) {
    const auto [unit, choice, slice] = Place(p, threadIdx.x);
    const int height = p.height.value(), pairs = p.depth / 2;
    const int half = unit * kLength >= height, own_row = unit * kLength - half * height;
    const int row = tile.first_row + half * p.second_half + own_row;
    const uint32_t expert = tile.expert(p, choice);
    // The first product asks for its input before its weights, behind which it would queue.
    if (!p.is_last) copy_inputs(p, tile);
    const bool is_live = slice < p.slices && expert < p.count && row < p.rows;
    const int left = is_live ? pairs - slice : 0;
    const int64_t first = (int64_t{expert} * p.depth + 2 * slice) * p.rows + row;
    Ring ring(p, p.values[half] + 2 * first, left, left);
    store.load_terms(p, tile);
    if (p.is_last) {
      await_earlier_kernels();
      copy_inputs(p, tile);
      await_all_copies();
    }
    ring.await();
    __syncthreads();

    const uint32_t* input = in_shared<uint32_t>(p.inputs_offset) + choice * pairs + slice;
    const int steps = __any_sync(kAllLanes, is_live) ? p.steps : 0;
    float accum[kLength] = {};
#pragma unroll 1
    for (int step = 0, pair = 0; step < steps; ++step, pair += p.slices) {
      if (step == p.trigger) let_next_kernel_start();
      const float2 x = unpack_pair<DType::kBF16>(pair < left ? input[pair] : 0);
      ring.await();
      add(accum, ring.unit(0), x.x);
      add(accum, ring.unit(1), x.y);
      ring.refill();
    }
    await_all_copies();
    if (slice >= p.slices) return;
    float* sums = in_shared<float>(p.sums_offset) + slice * p.pitch;
#pragma unroll
    for (int i = 0; i < kLength; ++i) sums[2 * (choice * height + own_row + i) + half] = accum[i];
  }

 private:
  static JAXGEMM_DEVICE void copy_inputs(const Params& p, const Tile& tile) {
#pragma unroll 1
    for (int i = threadIdx.x * kLength; i < p.choices.value() * p.depth; i += blockDim.x * kLength)
      copy_unit(shared_address(p.inputs_offset + 2 * i), tile.input(p, 0) + i, kUnitBytes);
  }

  static JAXGEMM_DEVICE void add(float (&accum)[kLength], uint4 unit, float x) {
    const uint32_t words[] = {unit.x, unit.y, unit.z, unit.w};
#pragma unroll
    for (int i = 0; i < kLength; i += 2) {
      const float2 two = unpack_pair<DType::kBF16>(words[i / 2]);
      accum[i] += x * two.x;
      accum[i + 1] += x * two.y;
    }
  }
};

}  // namespace jaxgemm::unsorted
