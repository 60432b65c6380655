// float32 products on the f16 tensor cores.
//
//   1. split    Scales each row by a power of two, and rounds it to one f16 part, which has TF32's
//               precision, or to a high and a low part, which together have float32's.
//   2. product  Multiplies the parts. Its guard (epilogue/guard.cuh) undoes the scales, and makes
//               NaN of each element that f16's narrow range may have spoiled.
//   3. repair   If there is any: computes those elements again from the float32 operands, in TF32.
//
// All three are always launched and the device decides, so the route runs inside a CUDA graph.
#pragma once

#include "passes/repack/repack.h"
#include "passes/split/real_form.h"
#include "product/gemm.h"

namespace jaxgemm::split {

struct Operand {
  Matrix values;
  // This is f16, with the same contiguous axis as the values. It is padded with zeros along K.
  Matrix parts;
  Matrix scales;       // This holds each row's RowScale.
  RealForm real_form;  // This is for a complex operand, whose `values` exist only in a repair.

  // The repair needs aligned rows. Values that lack them are copied over their parts, which the
  // product has finished with by then. These return the values as it reads them, and that copy.
  Matrix aligned() const;
  Repack aligning() const;
};

struct Route {
  int part_count;
  Operand a, b;  // If they hold the same values, they may share their workspace.
  uint32_t* doubted;
  GemmProblem original;

  bool shares_workspace() const { return a.parts.data == b.parts.data; }

  // Returns the product of the parts.
  GemmProblem product() const;
};

void check_route(const Route& route);

void load_split();
// This also clears `route.doubted`. The same call must launch the product next.
void launch_split(const Route& route, cudaStream_t stream);

void load_repair();
void launch_repair(const Route& route, cudaStream_t stream);

}  // namespace jaxgemm::split
