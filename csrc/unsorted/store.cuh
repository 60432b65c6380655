// Adds up a tile's partial sums in a fixed order, and stores the hidden rows or the layer's result.
#pragma once

#include "epilogue/gate.cuh"
#include "formats/elements.cuh"
#include "unsorted/tile.cuh"

namespace jaxgemm::unsorted {

// A thread has one row of one half of one choice. The two halves of a row are neighbours.
class Store {
 public:
  // The terms are loaded early, so that nothing waits for memory at the end.
  JAXGEMM_DEVICE void load_terms(const Params& p, const Tile& tile) {
    const int half = threadIdx.x % 2;
    const auto [choice, own_row] = p.height.divide(threadIdx.x / 2);
    row_ = tile.first_row + half * p.second_half + own_row;
    const uint32_t expert = choice < p.choices.value() ? tile.expert(p, choice) : p.count;
    is_live_ = expert < p.count && row_ < p.rows;
    if (is_live_ && p.biases[half]) bias_ = __ldg(p.biases[half] + int64_t{expert} * p.rows + row_);
    if (is_live_ && p.factors[half]) {
      factor_ =
          __ldg(p.factors[half] + int64_t{expert} * p.factor_rows + row_ * (p.factor_rows > 1));
    }
    const int index = tile.first_choice + choice;
    if (is_live_ && p.is_last) {
      score_ = p.score_type == DType::kF32 ? __ldg(static_cast<const uint32_t*>(p.scores) + index)
                                           : __ldg(static_cast<const uint16_t*>(p.scores) + index);
    }
  }

  JAXGEMM_DEVICE void finish(const Params& p, const Tile& tile) const {
    float* const sums = in_shared<float>(p.sums_offset) + threadIdx.x;
    const float bias = __uint_as_float(bias_ << 16);
    const bool stores = threadIdx.x < 2 * p.height.value() && row_ < p.rows;
    uint16_t* const out = p.out + tile.group * p.rows + row_;
    __syncthreads();
    float sum = 0;
    if (is_live_) {
#pragma unroll 8
      for (int part = 0; part < p.parts; ++part) sum += sums[part * p.pitch];
    }
    sum *= factor_;
    if (!p.is_last) {
      const GateFunction<false> gate(p.gating);
      const uint32_t own = gate.rounded(sum + bias, 0), next = __shfl_down_sync(kAllLanes, own, 1);
      if (stores && threadIdx.x % 2 == 0) *out = gate.hidden(own, next);
      return;
    }
    const float y = __bfloat162float(__float2bfloat16_rn(sum));
    if (threadIdx.x < 2 * p.height.value() * p.choices.value())
      *sums = (y + bias) * decode_wide_scale(score_, p.score_type);
    __syncthreads();
    if (!stores) return;
    float total = 0;
#pragma unroll 4
    for (int choice = 0; choice < p.choices.value(); ++choice)
      total += sums[choice * 2 * p.height.value()];
    *out = pack_pair<DType::kBF16>(total, 0);
  }

 private:
  int row_ = 0;
  bool is_live_ = false;
  uint32_t bias_ = 0, score_ = 0;  // These are raw bits, since decoding them would wait for them.
  float factor_ = 1;
};

}  // namespace jaxgemm::unsorted
