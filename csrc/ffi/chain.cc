// The handlers of chains.
#include <variant>

#include "ffi/product.h"
#include "passes/norm/norm.h"

namespace jaxgemm {
namespace {

// A chain is a few products and norms, any of which may read what those before it wrote. Each sets
// itself up, and fetches its weights, as the one before it ends. Its wait for that one covers all
// the earlier ones too, since no kernel ends before it has waited.
using Link = std::variant<Gemm, Norm>;

void launch_chain(std::vector<Link>& links, const Call& call) {
  for (size_t i = 0; i < links.size(); ++i) {
    const bool has_successor = i + 1 < links.size();
    if (Norm* norm = std::get_if<Norm>(&links[i])) {
      norm->start = i > 0 ? Start::kEarly : Start::kInOrder;
      norm->has_successor = has_successor;
      continue;
    }
    GemmProblem& problem = std::get<Gemm>(links[i]).problem;
    problem.awaits_a |= i > 0;
    problem.has_successor = has_successor;
    const Gemm* next = has_successor ? std::get_if<Gemm>(&links[i + 1]) : nullptr;
    // Repacked weights are not written yet, and of grouped ones only the device knows which count.
    if (next && !next->b && !next->problem.row_groups()) problem.next_weights = next->problem.b;
  }
  const cudaStream_t stream = call.stream();
  for (const Link& link : links) {
    if (const Norm* norm = std::get_if<Norm>(&link)) {
      launch_norm(*norm, stream);
    } else {
      std::get<Gemm>(link).launch(stream);
    }
  }
}

Norm read_norm(const Call& call) {
  Norm norm;
  norm.x = call.matrix("x");
  norm.out = call.matrix("out");
  norm.gain = call.optional_matrix("gain");
  norm.bias = call.optional_matrix("bias");
  norm.epsilon = call.attribute_or("epsilon", 0.0f);
  norm.centers = call.integer("centers");
  check_norm(norm);
  return norm;
}

Gemm read_product_link(const Call& call, const std::vector<Link>& earlier) {
  Gemm gemm(call);
  if (call.attribute_or("is_independent", 0)) {
    require(!earlier.empty() && std::holds_alternative<Gemm>(earlier.back()),
            "an independent link must follow a product");
    // It must still wait for any pass of its own.
    gemm.problem.is_independent = !(gemm.a || gemm.b || gemm.pieces || gemm.split_route);
  }
  return gemm;
}

template <class Body>
void for_each_link(const Call& call, Body&& body) {
  for (int i = 0, count = call.integer("links"); i < count; ++i) {
    const Call::Part part(call, concat(i, "_"));
    body();
  }
}

void load_chain(const Call& call) {
  for_each_link(call, [&] { has_product(call) ? load_product(call) : load_norm(read_norm(call)); });
}

void run_chain(const Call& call) {
  std::vector<Link> links;
  for_each_link(call, [&] {
    links.push_back(has_product(call) ? Link(read_product_link(call, links)) : read_norm(call));
  });
  launch_chain(links, call);
}

// The first version of that target has two products, of which the second multiplies the first's
// result.
constexpr std::string_view kSecond = "second_";

void load_two_products(const Call& call) {
  load_product(call);
  const Call::Part part(call, kSecond);
  load_product(call);
}

void run_two_products(const Call& call) {
  const Gemm first(call);
  const Call::Part part(call, kSecond);
  std::vector<Link> links{first, Gemm(call, &first.problem)};
  launch_chain(links, call);
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_chain_v1, load_two_products, run_two_products, "");
JAXGEMM_HANDLER(jaxgemm_chain_v2, load_chain, run_chain, "");
