// The handler of a layer of experts for a few tokens.
#include "ffi/call.h"
#include "ffi/options.h"
#include "unsorted/experts.h"

namespace jaxgemm {
namespace {

unsorted::Projection read_projection(const Call& call, const std::string& name) {
  unsorted::Projection w;
  w.values = read_values(call, name);
  w.biases = call.optional_matrix(name + "_biases");
  if (!(w.scales = call.optional_matrix(name + "_scales"))) return w;
  w.zero_points = call.optional_matrix(name + "_zero_points");
  w.factors = call.optional_matrix(name + "_factors");
  w.block_rows = call.integer(name + "_block_rows");
  w.block_cols = call.integer(name + "_block_cols");
  w.interleaved = call.integer(name + "_interleaved");
  return w;
}

unsorted::Layer read_layer(const Call& call) {
  return {call.matrix("x"),
          call.matrix("experts"),
          call.matrix("scores"),
          read_projection(call, "gate"),
          read_projection(call, "up"),
          read_projection(call, "down"),
          read_gate(call),
          call.integer("quantizes") != 0,
          call.matrix("hidden"),
          call.matrix("out")};
}

void load_unsorted(const Call& call) { unsorted::load(read_layer(call)); }

void run_unsorted(const Call& call) {
  const unsorted::Layer layer = read_layer(call);
  unsorted::check(layer);
  unsorted::launch(layer, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_unsorted_experts_v1, load_unsorted, run_unsorted, "");
