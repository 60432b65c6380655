// A product's tensors along the axes of a window.
#pragma once

#include "direct/small/params.h"

namespace jaxgemm::small {

struct Product {
  Extents sizes;
  int other_size;
  Tensor out;
  // These are what a block loads: A, B, any scales of theirs, and then the epilogue's terms.
  Tensor inputs[Params::kMostInputs];
  int input_count = 0;
  Terms terms;
  Encoding encodings[2];

  explicit Product(const GemmProblem& problem);

  void transpose();

  bool decodes() const { return encodings[0] || encodings[1]; }

  // The bytes of the smallest element among A, B and the result if their batch is contiguous, or 0.
  int contiguous_batch_element() const;

 private:
  template <class F>
  void for_each_tensor(F&& visit) {
    visit(out);
    std::for_each(inputs, inputs + input_count, visit);
  }

  void swap_batch_levels();
  void merge_batch_levels();
  void choose_batch_level();
};

}  // namespace jaxgemm::small
