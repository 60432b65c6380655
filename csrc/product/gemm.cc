#include "product/gemm.h"

#include <map>

#include "common/error.h"
#include "product/tile_scheduler.h"

namespace jaxgemm {
namespace {

std::map<std::string_view, GemmKernel>& registry() {
  static std::map<std::string_view, GemmKernel> kernels;
  return kernels;
}

bool fits(int size, int full) { return size == 1 || size == full; }

void check_batch(const char* name, const Matrix& m, const GemmProblem& p) {
  require(fits(m.outer, p.out.outer) && fits(m.inner, std::max(p.row_groups(), p.out.inner)),
          "the batch of ", name, " ", m, " does not broadcast to that of the result ", p.out);
}

void check_scales(const char* name, DType values, const Matrix& scales, int block_rows,
                  int block_cols, int rows, const GemmProblem& p) {
  if (!scales) return;
  check_batch(name, scales, p);
  check_format(values, scales.dtype, block_rows, block_cols);
  const int scale_rows = ceil_div(rows, block_rows), blocks = blocks_in(p.k(), block_cols);
  require(scales.rows == scale_rows && scales.cols == blocks, name, " ", scales, " must have ",
          scale_rows, " rows and ", blocks, " columns");
}

void check_fusion(const Fusion& f, const GemmProblem& p) {
  const bool doubles = p.out.dtype == DType::kF64;
  const DType sum = doubles ? DType::kF64 : DType::kF32;
  const auto check = [&](const char* name, const Matrix& m, int rows, int cols, bool any_type) {
    if (!m) return;
    check_batch(name, m, p);
    require(fits(m.rows, rows) && fits(m.cols, cols), name, " ", m, " must broadcast to ", rows,
            " x ", cols);
    require(m.dtype == sum || (any_type && !doubles && is_half(m.dtype)), name, " ", m, " must be ",
            sum);
  };
  check("a_factors", f.row_factors, p.m(), 1, false);
  check("b_factors", f.col_factors, 1, p.n(), false);
  check("alpha", f.alpha, 1, 1, false);
  check("beta", f.beta, 1, 1, false);
  check("c", f.c, p.m(), p.n(), true);
  check("bias", f.bias, p.m(), p.n(), true);
}

void check_gate_operands(const GemmProblem& p) {
  const auto check = [](const Matrix& gate, const Matrix& up) {
    require(bool(gate) == bool(up) && (!up || (gate.dtype == up.dtype && same_layout(gate, up))),
            "the gate's ", gate, " must be just like the up projection's ", up);
  };
  check(p.step.gate_b, p.b);
  check(p.step.gate_scales, p.b_scales);
  check(p.step.gate_zero_points, p.b_zero_points);
  if (p.step.kind != LayerStep::Kind::kPair) return;
  check(p.step.gate_a, p.a);
  check(p.step.gate_a_scales, p.a_scales);
  require(!p.groups.divide_depth() && !p.fusion.row_factors && !p.fusion.col_factors,
          "a pair of products takes no factors, and no groups along K");
}

void check_blocks_of_rows(const Matrix& m, const Matrix& out, DType dtype = DType::kF32) {
  require(m.dtype == dtype && m.outer == out.outer && m.inner == out.inner && m.rows == out.rows &&
              m.cols == ceil_div(out.cols, kScaleBlock),
          m, " must have one ", dtype, " for each block of each row of the result ", out);
}

void check_exponentials(const GemmProblem& p) {
  const Exponentials& e = p.exponentials;
  const auto check_rows = [&](const Matrix& m, DType dtype) {
    require(m.dtype == dtype && m.outer == p.out.outer && m.inner == p.out.inner &&
                m.rows == p.m() && m.cols == 1,
            m, " must have one ", dtype, " for each row of the result ", p.out);
  };
  check_rows(e.labels, DType::kI32);
  for (const Matrix* m : {&e.offsets, &e.label_logits}) {
    if (*m) check_rows(*m, DType::kF32);
  }
  const Matrix& sums = p.step.row_sums;
  for (const Matrix* m : {&e.maxima, &e.argmaxima, &e.logit_sums, &p.step.out_scales}) {
    if (!*m) continue;
    check_blocks_of_rows(*m, p.out, m == &e.argmaxima ? DType::kI32 : DType::kF32);
    require(same_layout(*m, sums) && sums.col_stride <= 1, *m, " and ", sums,
            " must both have contiguous rows");
  }
  require(e.width > 0 && e.width <= p.n() && e.softcap >= 0, "a width of ", e.width,
          " and a softcap of ", e.softcap, " do not fit the result ", p.out);
  require(bool(e.maxima) == bool(e.argmaxima) && (e.offsets || !p.step.out_scales),
          "maxima go only with their argmaxima, and scales only with offsets");
  require(p.fusion.activation == Activation::kNone, "logits take no activation");
}

void check_transposed_forms(const GemmProblem& p) {
  require(p.step.rounding == Rounding::kExactUp, "the scales of gradients must round 'exact_up'");
  for (int i = 0; i < 2; ++i) {
    const Matrix& m = p.transposed.values[i];
    require(m.dtype == DType::kE4M3 && m.rows == p.n() && m.cols == p.m() && m.row_major() &&
                has_aligned_contiguous_rows(m) && m.batch_size() == 1 && p.out.batch_size() == 1,
            m, " must be e4m3 with aligned rows, and the transpose of the one matrix ", p.out);
    check_blocks_of_rows(p.transposed.scales[i], m);
  }
}

void check_step(const GemmProblem& p) {
  using Kind = LayerStep::Kind;
  const LayerStep& s = p.step;
  if (s.kind == Kind::kNone) return;
  if (s.kind == Kind::kPair) return check_gate_operands(p);
  if (s.kind == Kind::kPermute) {
    require(!Output(p.out, p.fusion).fuses && p.groups.axis == Groups::Axis::kNone,
            "a permuted result takes no epilogue and no groups");
    return check_permutation(p.permutation, p.out);
  }
  require(p.out.row_major() && has_aligned_contiguous_rows(p.out) && !p.row_mask &&
              !p.groups.divide_depth() &&
              p.out.dtype == (s.out_scales ? DType::kE4M3 : DType::kBF16),
          "a layer's step needs a result of aligned rows, in bf16 or with scales, not ", p.out);
  if (s.kind == Kind::kExponentials) {
    check_exponentials(p);
    require(p.groups.axis == Groups::Axis::kNone, "row sums take no groups");
    return check_blocks_of_rows(s.row_sums, p.out);
  }
  for (const Matrix* m : {&s.g, &s.u, &s.g_gradient, &s.hidden}) {
    require(!*m || (m->dtype == DType::kBF16 && same_layout(*m, p.out)), *m,
            " must be bf16, in the layout of the result ", p.out);
  }
  const bool has_gate = s.kind == Kind::kGate || s.kind == Kind::kGateDerivative;
  const bool makes_hidden_rows = s.kind == Kind::kGate || s.kind == Kind::kActivation;
  require((s.u || makes_hidden_rows) && bool(s.g) == (has_gate && s.u),
          "this step lacks its buffer 'g' or 'u'");
  require(s.kind == Kind::kSavePreActivation || p.a.dtype != DType::kF16,
          "a gate takes no f16 operands");
  const Fusion& f = p.fusion;
  const bool is_residual = s.kind == Kind::kResidual;
  require(!is_residual || (p.out.batch_size() == 1 && has_aligned_contiguous_rows(s.u) && !f.beta &&
                           !f.row_factors && !f.col_factors),
          "a residual must be one aligned matrix, and takes no factors, not ", s.u);
  require(s.kind == Kind::kSavePreActivation ||
              (!f.alpha && (!f.c || is_residual) && f.activation == Activation::kNone &&
               f.bias.rows == 1 && s.gate_fusion.bias.rows == 1 &&
               (makes_hidden_rows || is_residual || !f.bias)),
          "a gate takes only factors and rows of biases, and its derivative only factors");
  check_scores(s.scores, s.row_sums, p.out);
  if (s.out_scales) {
    require(p.n() % kScaleBlock == 0 && (has_gate || is_fp8(p.a.dtype)), "the result ", p.out,
            " must be whole blocks, and with no gate come from FP8");
    check_blocks_of_rows(s.out_scales, p.out);
  }
  if (!has_gate && s.kind != Kind::kSavePreActivation) {
    if (!is_residual) check_without_gate(s.gate);
    require(p.groups.axis == Groups::Axis::kNone &&
                (!f.bias || (f.bias.cols == p.n() && f.bias.row_major())),
            "a layer with no gate takes no groups, and only a whole, contiguous row as its bias");
  }
  if (s.kind == Kind::kActivationDerivative) {
    check_column_sums(s.row_sums, s.out_scales ? kScaleBlock : kSummedRows, p.out);
    if (s.out_scales) check_transposed_forms(p);
  }
  if (s.kind != Kind::kGate) return;

  check_gate_operands(p);
  check_fusion(s.gate_fusion, p);
}

void check_groups(const GemmProblem& p) {
  const Groups& groups = p.groups;
  if (groups.axis == Groups::Axis::kRows) {
    require(p.out.inner == 1 && p.a.inner == 1, "with groups of rows, ", p.a, " and the result ",
            p.out, " have one batch level");
  } else if (groups.axis == Groups::Axis::kDepth) {
    require(p.out.inner == groups.count && p.a.inner == 1 && p.b.inner == 1 &&
                p.a.cols == p.b.cols && !p.a.row_major() && !p.b.row_major(),
            groups.count,
            " groups along K need as many results, and MN-major operands with one "
            "batch level, not ",
            p.a, " x ", p.b, " -> ", p.out);
  } else if (groups.axis == Groups::Axis::kBlocks) {
    require(p.out.inner == groups.count && p.a.inner == 1 && p.b.inner == 1 && groups.extent > 0,
            groups.count, " groups of blocks need as many results, and operands with one batch ",
            "level and a whole block, not ", p.a, " x ", p.b, " -> ", p.out);
  }
}

}  // namespace

bool register_gemm_kernel(const GemmKernel& kernel) {
  return registry().emplace(kernel.name, kernel).second;
}

const GemmKernel& find_gemm_kernel(std::string_view name) {
  const auto found = registry().find(name);
  require(found != registry().end(), "this build of the library has no kernel '", name,
          "': reinstall jaxgemm, with every kernel family");
  return found->second;
}

void check_problem(const GemmProblem& p) {
  require(p.a.dtype == DType::kF64 ? p.out.dtype == DType::kF64
                                   : is_wide(p.out.dtype) || p.step.out_scales,
          "the result must be f32, bf16 or f16 (f64, of f64 operands), not ", p.out.dtype);
  require(p.a.rows >= p.m() && p.b.rows >= p.n(), "operands ", p.a, " and ", p.b,
          " have too few rows for the result ", p.out);
  check_batch("a", p.a, p);
  check_batch("b", p.b, p);
  check_scales("a_scales", p.a.dtype, p.a_scales, 1, p.a_scale_cols, p.m(), p);
  check_scales("b_scales", p.b.dtype, p.b_scales, p.b_scale_rows, p.b_scale_cols, p.n(), p);
  check_zero_points(p.b_zero_points, p.b.dtype, p.b_scales);
  check_fusion(p.fusion, p);
  check_step(p);
  check_groups(p);
  require(!p.symmetric || (p.m() == p.n() && p.groups.axis == Groups::Axis::kNone && !p.row_mask),
          "a symmetric result must be square, with no groups and no row mask, not ", p.out);
}

void check_weights(const GemmProblem& p, DType a_type, bool knows_format, const char* formats,
                   bool takes_a_scales) {
  require(p.a.dtype == a_type && bool(p.a_scales) == takes_a_scales && p.b_scales && knows_format &&
              p.a.row_major() && p.b.row_major() && p.b_scales.col_stride <= 1,
          "this kernel multiplies ", a_type, " by ", formats, " weights, both K-major, not ", p.a,
          " by ", p.b, " in blocks of ", p.b_scale_cols);
  for (const Matrix* m : {&p.b_scales, &p.b_zero_points}) {
    require(reinterpret_cast<uintptr_t>(m->data) % 16 == 0, *m,
            " must start at a multiple of 16 bytes");
  }
}

void check_tiles(const GemmProblem& p, const Schedule& schedule, int tile_rows, int tile_cols) {
  // This leaves room to advance past the last tile in 32 bits.
  constexpr int64_t kMaxTiles = int64_t{1} << 30;
  require(schedule.band >= 1, "a band needs at least one row of tiles, not ", schedule.band);
  const int rows = tile_rows * schedule.cluster_m, cols = tile_cols * schedule.cluster_n;
  require(!p.symmetric || rows % cols == 0 || cols % rows == 0, "tiles of ", rows, " x ", cols,
          " do not make up the squares of a triangle");
  const int64_t tiles =
      std::max(TileScheduler::count(p.out, tile_rows, tile_cols, p.row_groups()),
               p.symmetric ? TileScheduler::count_in_triangle(p.out, rows, cols) : 0) *
      schedule.splits;
  require(tiles <= kMaxTiles, "the result ", p.out, " has ", tiles, " tiles, over the limit of ",
          kMaxTiles, ": split the batch");
}

}  // namespace jaxgemm
