// A gated layer of experts for a few tokens, in two launches and with no sort.
//
// Each choice of an expert is a product of its own, with one row. So a block looks its experts up
// itself, and choices of the same one share its weights only through L2.
#pragma once

#include <cuda_runtime_api.h>

#include "epilogue/layer_step.h"

namespace jaxgemm::unsorted {

// A token's choices, and their rows for the second product, must fit in one block.
constexpr int kMaxChoices = 16, kMaxSummed = 1 << 15;

// The inner batch level of each matrix numbers the experts. A row gives one column of the product.
struct Projection {
  Matrix values;
  Matrix scales, zero_points;  // Optional.
  int block_rows = 1, block_cols = 1;
  bool interleaved = false;  // Whether the values are 4-bit, in the order that `prepare` gives.
  Matrix factors, biases;    // Optional. Each has one column, and `factors` may have one row.
};

// hidden[t, j] = gating(x[t] . gate[e], x[t] . up[e]), where e = experts[t, j]
// out[t] = sum_j scores[t, j] * (bf16(hidden[t, j] . down[e]) + its bias), in float32
//
// A choice that names no expert adds nothing.
struct Layer {
  Matrix x, experts, scores;
  Projection gate, up, down;
  Gate gating;
  bool quantizes;  // Whether both products first round their rows to block FP8, as training does.
  Matrix hidden, out;
};

void check(const Layer& layer);
void load(const Layer& layer);
void launch(const Layer& layer, cudaStream_t stream);

}  // namespace jaxgemm::unsorted
