// A product as the scalar kernels see it, and the host code that derives it from a problem.
#pragma once

#include "direct/operands.h"
#include "direct/tile_grid.h"

namespace jaxgemm::scalar {

constexpr int kThreads = 256;
constexpr int kRunLength = 4;

// The operands whose lines a thread can load in runs along K. The count of loads limits the kernel.
enum class Runs { kNone, kOfA, kOfBoth };

Runs runs_of(const GemmProblem& problem);

struct Operand {
  direct::Rows values;
  uint32_t depth_stride;  // In bytes, so that an address takes one instruction.

  explicit Operand(const Matrix& m);
};

struct Params {
  direct::TileGrid grid;
  int tiles, rows;
  uint32_t depth;
  int team_shift;  // log2 of the lanes that share a tile.
  Operand a, b;
  Output output;

  Params(const GemmProblem& problem, const Schedule& schedule, int tile_rows);
};

void check(const GemmProblem& problem, const Schedule& schedule, int tile_rows);

}  // namespace jaxgemm::scalar
