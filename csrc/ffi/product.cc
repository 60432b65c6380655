// Attribute names are stored in exported functions, so a change that an old call would not survive
// needs a new target.
#include "ffi/product.h"

#include "ffi/options.h"
#include "passes/mirror/mirror.h"

namespace jaxgemm {
namespace {

Groups read_groups(const Call& call, const GemmProblem& p) {
  const auto axis = call.option<Groups::Axis>("grouped_axis", {"none", "rows", "depth", "blocks"});
  if (axis == Groups::Axis::kNone) return {};
  const Matrix sizes = call.matrix("group_sizes");
  require(sizes.dtype == DType::kI32 && (sizes.outer == 1 || sizes.outer == p.out.outer) &&
              sizes.inner == 1 && sizes.rows == 1 && sizes.col_stride <= 1,
          "group_sizes ", sizes, " must be one row of i32 for each outer batch element of ", p.out);
  const int depth = axis == Groups::Axis::kBlocks ? p.k() / kScaleBlock : p.k();
  return {axis, static_cast<const int32_t*>(sizes.data), sizes.cols,
          axis == Groups::Axis::kRows ? p.m() : depth, sizes.outer_stride};
}

// Reads the indices of a gathered operand, which then counts as having one contiguous row for each
// index.
void read_gather(const Call& call, GemmProblem& p) {
  const bool of_b = !call.optional_matrix("a_lines");
  const Matrix indices = call.optional_matrix(of_b ? "b_lines" : "a_lines");
  if (!indices) return;
  Matrix& operand = of_b ? p.b : p.a;
  require(indices.dtype == DType::kI32 && indices.total_rows() == 1 && operand.batch_size() == 1,
          "one row of i32 picks the contiguous rows of one matrix, not ", indices, " those of ",
          operand);
  p.gather = {of_b ? Gather::Side::kB : Gather::Side::kA, static_cast<const int32_t*>(indices.data),
              std::exchange(operand.row_major() ? operand.rows : operand.cols, indices.cols)};
}

// B is complex if either operand is, and then so is the result.
split::RealForm read_real_form(const Call& call, const std::string& name) {
  const Matrix pairs = call.pairs(name), out = call.pairs("out");
  if (!pairs) return {};
  require(call.pairs("b") && out.row_major() && (pairs.row_major() || pairs.row_stride == 1),
          "a complex product needs a complex b, a complex row-major result, and operands with "
          "contiguous rows or columns, not ",
          pairs, " and ", out);
  return {pairs, name == "b", bool(call.pairs("a")),
          call.attribute_or(name + "_conjugate", 0) != 0};
}

// An operand comes either ready for the kernel, or as a source together with workspace to repack it
// into.
LayerStep read_step(const Call& call, const GemmProblem& p) {
  using Kind = LayerStep::Kind;
  LayerStep step;
  step.kind =
      call.option<Kind>("step", {"none", "keep", "gate", "slope", "pair", "exponentials",
                                 "activation", "activation_derivative", "residual", "permute"});
  if (step.kind == Kind::kResidual) step.u = p.fusion.c;
  if (step.kind == Kind::kNone || step.kind == Kind::kResidual || step.kind == Kind::kPermute)
    return step;
  if (step.kind == Kind::kExponentials) {
    step.out_scales = call.optional_matrix("out_scales");
    step.row_sums = call.matrix("row_sums");
    return step;
  }
  if (step.kind == Kind::kGate || step.kind == Kind::kPair) {
    step.gate_b = read_values(call, "gate");
    step.gate_scales = call.optional_matrix("gate_scales");
  }
  if (step.kind == Kind::kPair) {
    step.gate_a = call.matrix("gate_a");
    step.gate_a_scales = call.optional_matrix("gate_a_scales");
    return step;
  }
  step.u = call.optional_matrix("u");
  if (step.kind == Kind::kSavePreActivation) return step;
  step.gate = read_gate(call);
  if (step.kind != Kind::kGateDerivative) step.out_scales = call.optional_matrix("out_scales");
  if (step.out_scales) step.rounding = read_rounding(call);
  if (step.kind == Kind::kActivationDerivative) step.row_sums = call.optional_matrix("column_sums");
  if (step.kind == Kind::kActivation || step.kind == Kind::kActivationDerivative) return step;
  step.g = call.optional_matrix("g");
  if (step.kind == Kind::kGateDerivative) {
    step.g_gradient = call.matrix("g_gradient");
    if ((step.scores = call.optional_matrix("scores"))) {
      step.hidden = call.matrix("hidden");
      step.row_sums = call.matrix("score_parts");
    }
    return step;
  }
  step.gate_zero_points = call.optional_matrix("gate_zero_points");
  step.gate_fusion.bias = call.optional_matrix("gate_bias");
  step.gate_fusion.row_factors = p.fusion.row_factors;
  step.gate_fusion.col_factors = call.optional_matrix("gate_factors").transposed();
  return step;
}

Exponentials read_exponentials(const Call& call) {
  return {call.integer("width"),
          call.attribute_or("softcap", 0.0f),
          call.matrix("labels"),
          call.optional_matrix("offsets"),
          call.matrix("label_logits"),
          call.optional_matrix("maxima"),
          call.optional_matrix("argmaxima"),
          call.optional_matrix("logit_sums")};
}

Permutation read_permutation(const Call& call) {
  const auto index = [&](char letter) {
    Permutation::Index index;
    for (int i = 0; i < Permutation::kDigits; ++i) {
      const int size = call.attribute_or(concat(letter, i, "_size"), 1);
      require(size >= 1, "an axis of a permuted result cannot have size ", size);
      index.sizes[i] = Divisor(size);
      index.strides[i] = call.attribute_or(concat(letter, i, "_stride"), 0);
    }
    return index;
  };
  return {index('i'), index('j'), index('r'), index('c')};
}

// A product that is run again may be skipped, but only if XLA has left its earlier results in
// place.
const uint32_t* read_staleness(const Call& call, const GemmProblem& p) {
  const Matrix out = call.optional_matrix(earlier("out"));
  if (!out) return nullptr;
  const Matrix scales = call.optional_matrix(earlier("out_scales"));
  const uint32_t* is_stale = call.words("is_stale", 1);
  return out.data == p.out.data && scales.data == p.step.out_scales.data ? is_stale : nullptr;
}

// A product of an operand with its own transpose has no workspace for b.
split::Route read_split_route(const Call& call, const GemmKernel& kernel, const GemmProblem& p) {
  const auto operand = [&](const std::string& name, const Matrix& values) {
    return split::Operand{values, call.matrix(name + "_parts"), call.matrix(name + "_rows"),
                          read_real_form(call, name)};
  };
  const split::Route route{kernel.parts, operand("a", p.a),
                           operand(call.optional_matrix("b_parts") ? "b" : "a", p.b),
                           call.words("doubted", 1), p};
  split::check_route(route);
  return route;
}

Mirror read_mirror(const Call& call) {
  return call.option<Mirror>("mirror", {"none", "kernel", "pass"});
}

}  // namespace

const GemmKernel& read_kernel(const Call& call) { return find_gemm_kernel(call.text("kernel")); }

Schedule read_schedule(const Call& call) {
  return {call.integer("cluster_m"), call.integer("cluster_n"), call.integer("splits"),
          call.integer("band"), call.integer("blocks_per_sm")};
}

Fusion read_fusion(const Call& call) {
  Fusion fusion;
  fusion.alpha = call.optional_matrix("alpha");
  fusion.beta = call.optional_matrix("beta");
  fusion.c = call.optional_matrix("c");
  fusion.bias = call.optional_matrix("bias");
  fusion.activation = call.option<Activation>("activation", {"none", "relu", "gelu", "silu"});
  return fusion;
}

Repack read_repack(const Call& call, const std::string& name) {
  if (const split::RealForm form = read_real_form(call, name))
    return {{}, form.stored_in(call.matrix(name + "_parts")), {}};
  const std::string prefix = name + "_source";
  if (!call.optional_matrix(prefix)) return {{}, read_values(call, name), {}};
  const Matrix scales = call.optional_matrix(prefix + "_scales");
  Repack repack{read_values(call, name, "_source"),
                scales ? call.matrix(name + "_repacked") : read_values(call, name, "_repacked"),
                scales};
  if (scales) {
    repack.block_rows = call.integer(prefix + "_block_rows");
    repack.block_cols = call.integer(prefix + "_block_cols");
    repack.interleaved = call.integer(prefix + "_interleaved");
    repack.zero_points = call.optional_matrix(prefix + "_zero_points");
  }
  check_repack(repack);
  return repack;
}

Gemm::Gemm(const Call& call, const GemmProblem* before, const GemmProblem* redo)
    : a(before ? Repack{{}, before->out, {}} : read_repack(call, "a")),
      b(read_repack(call, "b")),
      kernel(read_kernel(call)),
      schedule(read_schedule(call)),
      mirror(read_mirror(call)) {
  problem.a = a.operand();
  problem.b = b.operand();
  problem.awaits_a = a || before || redo;
  problem.awaits_b = b || redo;
  problem.out = redo ? redo->out : call.pairs("b") ? call.pairs("out") : call.matrix("out");
  problem.a_scales = before ? before->step.out_scales : call.optional_matrix("a_scales");
  problem.a_scale_cols = call.attribute_or("a_scale_cols", kScaleBlock);
  problem.b_scales = call.optional_matrix("b_scales");
  if (problem.b_scales) {
    problem.b_scale_rows = call.integer("b_scale_rows");
    problem.b_scale_cols = call.integer("b_scale_cols");
    problem.b_zero_points = call.optional_matrix("b_zero_points");
  }
  problem.b_interleaved = call.attribute_or("b_interleaved", 0);
  problem.fusion = read_fusion(call);
  problem.fusion.row_factors = call.optional_matrix("a_factors");
  problem.fusion.col_factors = call.optional_matrix("b_factors").transposed();
  read_gather(call, problem);
  problem.groups = read_groups(call, problem);
  problem.step = read_step(call, problem);
  if (problem.step.kind == LayerStep::Kind::kPermute) problem.permutation = read_permutation(call);
  if (problem.step.kind == LayerStep::Kind::kExponentials) {
    problem.exponentials = read_exponentials(call);
    problem.condition = read_staleness(call, problem);
    if (Matrix& out = problem.out; !problem.exponentials.offsets) {
      // Nothing is stored, so the result's one column stands for all of them.
      out.row_stride = out.cols = call.integer("cols");
      out.col_stride = 1;
    }
  }
  if (problem.step.kind == LayerStep::Kind::kActivationDerivative && problem.step.out_scales) {
    problem.transposed = {{call.matrix("transposed_values"), call.matrix("hidden_values")},
                          {call.matrix("transposed_scales"), call.matrix("hidden_scales")}};
  }
  if (redo) {
    problem.step.g = redo->step.g;
    problem.step.u = redo->step.u;
    problem.condition = call.words("condition", 1);
  }
  require(problem.step.kind == kernel.step && problem.gather.side == kernel.gathers &&
              (problem.groups.axis != Groups::Axis::kBlocks || kernel.takes_groups_of_blocks),
          "the kernel '", kernel.name,
          "' was built for another step, gather or groups than this call's");
  problem.partial_sums = call.optional_matrix("partial_sums");
  problem.symmetric = mirror == Mirror::kByKernel;
  require(kernel.takes_symmetric || !problem.symmetric, "the kernel '", kernel.name,
          "' cannot mirror its result");
  if (mirror == Mirror::kByPass) check_mirror(problem.out);
  if (call.optional_matrix("a_parts")) {
    split_route = read_split_route(call, kernel, problem);
    problem = split_route->product();
  }
  kernel.check(problem, schedule);
  if (const Matrix partial_results = call.optional_matrix("pieces")) {
    uint32_t* table = call.words("table", Pieces::table_words(problem.groups, partial_results));
    pieces = {problem.groups, problem.out, partial_results, reinterpret_cast<int32_t*>(table)};
    check_pieces(*pieces, problem);
    kernel.check(pieces->rest(problem), schedule);
  }
}

void Gemm::launch(cudaStream_t stream) const {
  launch_repack(a, b, stream);
  if (split_route) split::launch_split(*split_route, stream);
  launch_product(stream);
  if (split_route) split::launch_repair(*split_route, stream);
  if (mirror == Mirror::kByPass) launch_mirror(problem.out, stream);
}

void Gemm::launch_product(cudaStream_t stream) const {
  if (!pieces) return kernel.launch(problem, schedule, stream);
  launch_cutting(*pieces, stream);
  kernel.launch(pieces->shortened(problem), schedule, stream);
  kernel.launch(pieces->rest(problem), schedule, stream);
  launch_adding(*pieces, stream);
}

bool has_product(const Call& call) {
  return !call.attribute_or<std::string_view>("kernel", "").empty();
}

void load_product(const Call& call) {
  read_kernel(call).load();
  if (call.optional_matrix("a_source") || call.optional_matrix("b_source")) load_repack();
  if (call.optional_matrix("pieces")) load_pieces();
  if (read_mirror(call) == Mirror::kByPass) load_mirror();
  if (call.optional_matrix("a_parts")) split::load_split(), split::load_repair();
}

}  // namespace jaxgemm
