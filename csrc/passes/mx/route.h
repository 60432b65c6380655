// MX x MX on Hopper's FP8 tensor cores, which cannot apply a scale every 32 elements.
//
//   1. shift   Gives each row one scale, and moves its elements' exponents to match.
//   2. fast    Multiplies the shifted FP8 operands; the epilogue applies the row scales.
//   3. guard   Bounds what the shift lost in each row of the result, and marks the doubtful rows.
//   4. decode  If any row is marked: decodes the original operands to bf16, which is exact.
//   5. exact   If any row is marked: computes those rows again from the decoded operands.
//
// All five are always launched and the device decides, so the route runs inside a CUDA graph.
#pragma once

#include "product/gemm.h"

namespace jaxgemm::mx {

constexpr int kBlock = 32;

// What the guard needs to know of a shifted row, in units of the row's scale.
struct alignas(8) RowBounds {
  float amax;  // No element is larger, before or after the shift.
  float loss;  // The elements' rounding errors sum to no more, in magnitude.
};

// All six have the same layout and the same rows.
struct Operand {
  Matrix values, scales;
  Matrix shifted;  // FP8.
  Matrix factors;  // One float32 a row: its scale.
  Matrix bounds;   // One RowBounds a row.
  Matrix decoded;  // bf16.
};

struct Product {
  const GemmKernel& kernel;
  Schedule schedule;
};

struct Route {
  Operand a, b;
  Matrix out;
  Fusion fusion;  // With no factors.
  RowMask redone;
  Product fast, exact;
};

void check_route(const Route& route);
void load_route();
void launch_route(const Route& route, cudaStream_t stream);

void load_shift();
// Also clears `route.redone.any`.
void launch_shift(const Route& route, cudaStream_t stream);

void load_guard();
void launch_guard(const Route& route, cudaStream_t stream);

}  // namespace jaxgemm::mx
