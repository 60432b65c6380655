// The handlers of conversions to and from the block-scaled formats.
#include "passes/quantize/quantize.h"

#include "ffi/call.h"
#include "ffi/options.h"
#include "passes/quantize/affine.h"
#include "passes/quantize/integers.h"
#include "passes/widen/widen.h"

namespace jaxgemm {
namespace {

Conversion read_conversion(const Call& call) {
  return {call.matrix("dense"),       call.matrix("values"),
          call.matrix("scales"),      call.optional_matrix("tensor_scale"),
          call.integer("block_rows"), call.integer("block_cols")};
}

QuantizeProblem read_quantize(const Call& call) {
  return {read_conversion(call), call.optional_matrix("tensor_amax"), read_rounding(call)};
}

void prepare_quantize(const Call& call) {
  const Conversion c = read_conversion(call);
  c.block_cols == kWholeRow ? load_quantize_rows(c) : load_quantize(c);
}

void run_quantize(const Call& call) {
  const QuantizeProblem problem = read_quantize(call);
  check_quantize(problem);
  if (problem.conversion.block_cols == kWholeRow) {
    return launch_quantize_rows(problem.conversion, call.stream());
  }
  launch_quantize(problem, call.stream());
}

void prepare_quantize_integers(const Call& call) { load_quantize_integers(read_conversion(call)); }

void run_quantize_integers(const Call& call) {
  QuantizeIntegers problem{read_conversion(call), call.optional_matrix("zero_points"),
                           call.optional_matrix("above"), call.optional_matrix("below")};
  // A call reads any 4-bit buffer as E2M1, since `prepare` keeps that format's bits in int4.
  DType& type = problem.conversion.values.dtype;
  if (type == DType::kE2M1) type = DType::kI4;
  check_quantize_integers(problem);
  launch_quantize_integers(problem, call.stream());
}

void prepare_quantize_both(const Call& call) { load_quantize_both(read_conversion(call)); }

void run_quantize_both(const Call& call) {
  QuantizeBoth problem{read_quantize(call), read_quantize(call), call.optional_matrix("sums")};
  Conversion& other = problem.along_cols.conversion;
  other.dense = other.dense.transposed();
  other.values = call.matrix("transposed_values");
  other.scales = call.matrix("transposed_scales");
  check_quantize_both(problem);
  launch_quantize_both(problem, call.stream());
}

QuantizeAffine read_quantize_affine(const Call& call) {
  const auto optional = [&](const std::string& name) { return call.optional_matrix(name); };
  const Matrix x = call.matrix("x");
  Matrix dense = x;
  dense.dtype =
      call.option<int>("rounded_to", {"bfloat16", "float32"}) ? DType::kF32 : DType::kBF16;
  const auto form = [&](const std::string& name, const Matrix& source) {
    const Matrix values = optional(name + "values");
    const Matrix scales = values ? call.matrix(name + "scales") : Matrix{};
    const Conversion c{
        source, values, scales, {}, call.integer("block_rows"), call.integer("block_cols")};
    return QuantizeProblem{c, {}, read_rounding(call)};
  };
  return {x,
          optional("shift"),
          optional("factor"),
          optional("gain"),
          optional("bias"),
          form("", dense),
          form("transposed_", dense.transposed())};
}

void prepare_quantize_affine(const Call& call) { load_quantize_affine(read_quantize_affine(call)); }

void run_quantize_affine(const Call& call) {
  const QuantizeAffine problem = read_quantize_affine(call);
  check_quantize_affine(problem);
  launch_quantize_affine(problem, call.stream());
}

void prepare_quantize_derivatives(const Call&) { load_quantize_derivatives(); }

void run_quantize_derivatives(const Call& call) {
  const Matrix g = call.optional_matrix("g"), u = call.matrix("u");
  const Matrix scores = call.optional_matrix("scores"), hidden = call.optional_matrix("hidden");
  const auto form = [&](const std::string& name, const Matrix& dense) {
    if (!dense) return QuantizeProblem{};
    const Conversion c{dense, call.matrix(name + "values"), call.matrix(name + "scales"), {}, 1,
                       128};
    return QuantizeProblem{c, {}, read_rounding(call)};
  };
  const auto transposed_form = [&](const std::string& name, const Matrix& dense) {
    return hidden ? QuantizeProblem{} : form(name + "transposed_", dense.transposed());
  };
  const auto dense_form = [&](const char* name, const Matrix& like) {
    return hidden && like ? call.matrix(name) : Matrix{};
  };
  const QuantizeDerivatives problem{
      read_gate(call),
      g,
      u,
      call.matrix("hidden_gradient"),
      {form("g_gradient_", g), form("u_gradient_", u)},
      {transposed_form("g_gradient_", g), transposed_form("u_gradient_", u),
       transposed_form("hidden_", u)},
      {dense_form("g_gradient", g), dense_form("u_gradient", u), hidden},
      scores,
      scores ? call.matrix("score_parts") : Matrix{},
      {g ? call.optional_matrix("g_gradient_sums") : Matrix{},
       call.optional_matrix("u_gradient_sums")}};
  check_quantize_derivatives(problem);
  launch_quantize_derivatives(problem, call.stream());
}

void prepare_requantize(const Call&) { load_requantize(); }

void run_requantize(const Call& call) {
  const Matrix source = call.matrix("source");
  Conversion c{source.transposed(),        call.matrix("values"),     call.matrix("scales"), {},
               call.integer("block_rows"), call.integer("block_cols")};
  // The kernel decodes to bf16 in shared memory, where it pads the source with rows of zeros.
  c.dense.dtype = DType::kBF16;
  c.dense.cols = round_up(source.rows, kRunLength);
  c.dense.col_stride = source.cols;
  const Requantize problem{source, call.matrix("source_scales"), {c, {}, read_rounding(call)}};
  check_requantize(problem);
  launch_requantize(problem, call.stream());
}

void prepare_widen(const Call&) { load_widen(); }

void run_widen(const Call& call) {
  const Widening problem{read_values(call, "values"),         call.matrix("scales"),
                         call.optional_matrix("zero_points"), call.integer("block_cols"),
                         call.integer("interleaved") != 0,    call.matrix("out"),
                         call.matrix("out_scales"),           call.words("inexact", 1)};
  check_widening(problem);
  launch_widen(problem, call.stream());
}

void prepare_rescale(const Call&) { load_rescale(); }

void run_rescale(const Call& call) {
  const Rescale problem{call.matrix("values"), call.matrix("factors"), call.matrix("out")};
  check_rescale(problem);
  launch_rescale(problem, call.stream());
}

void prepare_dequantize(const Call& call) { load_dequantize(read_conversion(call)); }

void run_dequantize(const Call& call) {
  const Conversion conversion = read_conversion(call);
  check_conversion(conversion);
  require(conversion.block_cols != kWholeRow, "no kernel decodes whole rows");
  launch_dequantize(conversion, call.stream());
}

}  // namespace
}  // namespace jaxgemm

JAXGEMM_HANDLER(jaxgemm_quantize_v1, prepare_quantize, run_quantize, "");
JAXGEMM_HANDLER(jaxgemm_quantize_integers_v1, prepare_quantize_integers, run_quantize_integers, "");
JAXGEMM_HANDLER(jaxgemm_quantize_both_v1, prepare_quantize_both, run_quantize_both, "");
JAXGEMM_HANDLER(jaxgemm_quantize_affine_v1, prepare_quantize_affine, run_quantize_affine, "");
JAXGEMM_HANDLER(jaxgemm_quantize_slopes_v1, prepare_quantize_derivatives, run_quantize_derivatives,
                "");
JAXGEMM_HANDLER(jaxgemm_requantize_v1, prepare_requantize, run_requantize, "");
JAXGEMM_HANDLER(jaxgemm_widen_v1, prepare_widen, run_widen, "");
JAXGEMM_HANDLER(jaxgemm_rescale_v1, prepare_rescale, run_rescale, "values");
JAXGEMM_HANDLER(jaxgemm_dequantize_v1, prepare_dequantize, run_dequantize, "");
