// The mainloop for weights whose rows are contiguous, in any format.
//
// A thread keeps to one unit of K, so its part of the input stays in registers, and a warp reads
// 512 consecutive bytes. The eight quads of a warp thus hold different parts of K. Each gives mma
// its weights as two rows and its input as one column, and keeps the sums where those meet.
#pragma once

#include "common/mma.cuh"
#include "formats/scale_rules.cuh"
#include "unsorted/runs.cuh"
#include "unsorted/scales.cuh"
#include "unsorted/store.cuh"

namespace jaxgemm::unsorted {

// A thread's part of a row of the input.
template <int kLength, DType kWide>
struct InputRun {
  alignas(16) uint32_t words[kLength / 2] = {};
  float scale = 1;

  // The kernel before may have written it, so these loads must not be marked read-only.
  JAXGEMM_DEVICE void load(const uint16_t* source) {
#pragma unroll
    for (int i = 0; i < kLength / 8; ++i)
      reinterpret_cast<uint4*>(words)[i] = __ldca(reinterpret_cast<const uint4*>(source) + i);
  }

  // Leaves the values of block FP8's codes, and their scale. Neighbouring lanes hold each block.
  JAXGEMM_DEVICE void quantize() {
    uint32_t most = 0;
#pragma unroll
    for (uint32_t word : words) most = __vmaxu2(most, word & both(0x7FFF));
    most = max(most << 16, most & 0xFFFF0000);
#pragma unroll
    for (int lanes = 1; lanes < kScaleBlock / kLength; lanes *= 2)
      most = max(most, __shfl_xor_sync(kAllLanes, most, lanes));
    const BlockFp8Rule rule(Rounding::kExactUp, __uint_as_float(most));
    const __nv_bfloat162 limit = __float2bfloat162_rn(kCeiling<DType::kE4M3, DType::kBF16>);
#pragma unroll
    for (uint32_t& word : words) {
      const __nv_bfloat162 clipped = __hmin2(__hmax2(weights::as_pair(word), -limit), limit);
      const float2 two = unpack_pair<DType::kBF16>(bit_cast<uint32_t>(clipped));
      word = widened_pair<kWide>(__nv_cvt_float2_to_fp8x2({rule.apply(two.x), rule.apply(two.y)},
                                                          __NV_SATFINITE, __NV_E4M3));
    }
    scale = rule.scale;
  }
};

// With f16 as `kWide`, the layer must quantize its inputs.
template <class Run, int kBits, DType kWide = DType::kBF16>
class AlongRows {
  static constexpr int kLength = kUnitBytes * 8 / kBits;
  static constexpr bool kIsScaled = kBits < 16;
  static constexpr bool kScalesSums = std::is_same_v<Run, BlockFp8Run<kWide>>;
  using Input = InputRun<kLength, kWide>;

 public:
  // A block whose places outnumber its threads takes them in several passes.
  static JAXGEMM_DEVICE void multiply(const Params& p, const Tile& tile, Store& store) {
    const int places = p.slices * p.choices.value() * p.lanes.value();
#pragma unroll 1
    for (int first = 0; first < places; first += blockDim.x)
      pass(p, tile, store, first, first + blockDim.x >= places ? p.trigger : -1);
  }

 private:
  static JAXGEMM_DEVICE void pass(const Params& p, const Tile& tile, Store& store, int first_place,
                                  int trigger) {
    const Place place(p, first_place + threadIdx.x);
    const int col = place.unit * kLength, height = p.height.value();
    const uint16_t* source = tile.input(p, place.choice) + col;
    Input input;
    // The first product asks for its input before its weights, behind which it would queue.
    if (!p.is_last && col < p.depth) input.load(source);
    const uint32_t expert = tile.expert(p, place.choice);
    const bool is_live = place.slice < p.slices && expert < p.count;
    if (kIsScaled && first_place == 0) {
      copy_table(p, p.scales, tile);
      if (has_zero_points() && p.zero_points.bytes) copy_table(p, p.zero_points, tile);
    }
    const auto rows_left = [&](int first) {
      return is_live && col < p.depth ? min(height, p.rows - first) - place.slice : 0;
    };
    const int64_t first_row = int64_t{expert} * p.rows + tile.first_row + place.slice;
    Ring ring(p, p.values[0] + first_row * (p.depth * kBits / 8) + place.unit * kUnitBytes,
              rows_left(tile.first_row), rows_left(tile.first_row + p.second_half));
    if (first_place == 0) store.load_terms(p, tile);

    // Past the end of K, any scale of the row will do.
    const int block = min(col, p.depth - kLength) >> p.col_shift;
    const TableColumn scales(p, p.scales, tile, place.choice, expert, block * p.scale_bytes);
    const TableColumn zero_points(p, p.zero_points, tile, place.choice, expert, block);
    const int quad = lane_index() / kQuad;
    const int rows_with_sums = is_live && lane_index() % kQuad == quad / 2 ? height : 0;
    float2* const sums = in_shared<float2>(p.sums_offset) + place.unit / kQuad * (p.pitch / 2) +
                         place.choice * height;
    if (p.is_last) {
      await_earlier_kernels();
      if (col < p.depth) input.load(source);
    }
    ring.await();
    if constexpr (kIsScaled) __syncthreads();
    if constexpr (kScalesSums) {
      if (is_live) put_scales_in_sums(p, tile, scales, place.slice, sums);
      __syncwarp();
    }
    if (kWide == DType::kF16 || (kIsScaled && p.quantizes)) input.quantize();

    const int steps = __any_sync(kAllLanes, is_live) ? p.steps : 0;
#pragma unroll 1
    for (int step = 0, row = place.slice; step < steps; ++step, row += p.slices) {
      if (step == trigger) let_next_kernel_start();
      float2 factors{Run::kUnit, Run::kUnit};
      if (kScalesSums && row < rows_with_sums) factors = sums[row];
      Run runs[2];
      bool is_general = false;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const RunScales bits = scales_of(p, scales, zero_points, half, min(row, height - 1));
        is_general |= runs[half].start(bits, p.scale_type);
      }
      if constexpr (Run::kHasTwoWays) is_general = __any_sync(kAllLanes, is_general && is_live);
      ring.await();
      float accum[2][4] = {};
      is_general ? multiply_units<true>(ring, runs, input, accum)
                 : multiply_units<false>(ring, runs, input, accum);
      ring.refill();
      const auto sum = [&](int at) {
        return quad % 2 ? accum[0][at + 1] + accum[1][at + 1] : accum[0][at] + accum[1][at];
      };
      const float2 two{sum(0) * factors.x * input.scale, sum(2) * factors.y * input.scale};
      if (row < rows_with_sums) sums[row] = two;
    }
    await_all_copies();
  }

  // Finding and decoding block FP8's scales would take longer than the rest of a step. So a quad's
  // lanes share that work beforehand, and leave each scale where its sum will go.
  static JAXGEMM_DEVICE void put_scales_in_sums(const Params& p, const Tile& tile,
                                                const TableColumn& scales, int slice,
                                                float2* sums) {
#pragma unroll 1
    for (int row = slice + lane_index() % kQuad * p.slices; row < p.height.value();
         row += kQuad * p.slices) {
      const auto scale = [&](int half) {
        const int first = tile.first_row + half * p.second_half;
        const int block = ((first + row) >> p.row_shift) - (first >> p.row_shift);
        const uint32_t bits = scales.read_low_bits(half, block);
        const float power = decode_e8m0(bits & 0xFF), wide = decode_wide_scale(bits, p.scale_type);
        return p.scale_type == DType::kE8M0 ? power : wide;
      };
      sums[row] = {scale(0), scale(1)};
    }
  }

  static constexpr JAXGEMM_DEVICE bool has_zero_points() {
    if constexpr (kIsScaled && !kScalesSums) {
      return Run::kScales == Scales::kWithZeroPoint;
    } else {
      return false;
    }
  }

  static JAXGEMM_DEVICE RunScales scales_of(const Params& p, const TableColumn& scales,
                                            const TableColumn& zero_points, int half, int row) {
    if constexpr (!kIsScaled || kScalesSums) {
      return {};
    } else if constexpr (Run::kScales == Scales::kTwoBytes) {
      const uint32_t two = scales.read<uint16_t>(half, row);
      return {two & 0xFF, two >> 8};
    } else if constexpr (has_zero_points()) {
      return {scales.read_low_bits(half, row),
              p.zero_points.bytes ? zero_points.read<uint8_t>(half, row) : 0};
    } else {  // The MX formats are left.
      return {scales.read<uint8_t>(half, row)};
    }
  }

  // Two sets of accumulators take turns, which halves the chain of dependent mmas.
  template <bool kGeneral>
  static JAXGEMM_DEVICE void multiply_units(const Ring& ring, Run (&runs)[2], const Input& input,
                                            float (&accum)[2][4]) {
    using Element = std::conditional_t<kWide == DType::kF16, __half, __nv_bfloat16>;
    uint32_t codes[2][kBits] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 unit = ring.unit(half);
      memcpy(codes[half], &unit, sizeof(unit));
      runs[half].see(codes[half]);
    }
#pragma unroll
    for (int piece = 0; piece < kLength / 8; ++piece) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        runs[half].template decode<kGeneral>(codes[half], piece, pairs[half]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t a[] = {pairs[0][2 * i], pairs[1][2 * i], pairs[0][2 * i + 1],
                              pairs[1][2 * i + 1]};
        mma_16x8<Element>(accum[i], accum[i] + 2, a, input.words + 4 * piece + 2 * i);
      }
    }
  }
};

}  // namespace jaxgemm::unsorted
