// Chooses a product's windows, and places their boxes in shared memory.
#pragma once

#include "direct/small/product.h"

namespace jaxgemm::small {

class Layout {
 public:
  Layout(const Product& product, Tile tile) : x_(product), tile_(tile) {}

  // Fills in the boxes, and returns their bytes.
  int place(const Extents& extents, Params& params) const;

  // Cuts the matrices until a window fits in `budget` bytes, and then adds matrices while it does.
  Extents largest_window(int budget) const;

 private:
  Padding padding(const Tensor& tensor, const Extents& extents) const;
  bool can_span_batch() const;
  double bytes(const Extents& extents, int budget) const;
  double traffic(const Extents& extents) const;
  Extents cut(const Extents& extents, double size, int budget) const;

  const Product& x_;
  const Tile tile_;
};

}  // namespace jaxgemm::small
