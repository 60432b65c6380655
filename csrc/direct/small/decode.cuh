// Decodes a window's FP8 and FP4 operands to bf16, from one box to another.
#pragma once

#include "direct/small/sums.cuh"
#include "formats/decoders.cuh"

namespace jaxgemm::small {

// Reads words that start at any byte.
template <int kWords>
JAXGEMM_DEVICE void read_words(uint32_t (&words)[kWords], int at) {
  if (kWords == 4 && at % kChunkBytes == 0) {
    const uint4 chunk = shared<uint4>(at);
    memcpy(words, &chunk, sizeof(words));
    return;
  }
  uint32_t covering[kWords + 1];
#pragma unroll
  for (int i = 0; i <= kWords; ++i) covering[i] = shared<uint32_t>((at & -4) + 4 * i);
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __funnelshift_r(covering[i], covering[i + 1], 8 * at);
}

JAXGEMM_DEVICE float read_scale(int at, DType dtype) {
  if (dtype == DType::kE8M0) return decode_e8m0(shared<uint8_t>(at));
  if (dtype == DType::kE4M3) return decode_scale(shared<uint8_t>(at), dtype);
  return dtype == DType::kF32 ? shared<float>(at) : decode_wide_scale(shared<uint16_t>(at), dtype);
}

// A row's last piece may run on into the next row. The fragments leave that part out.
template <DType kCodes>
JAXGEMM_DEVICE void decode(const Params& params, const Window& w, int side) {
  constexpr int kWords = Decoder<kCodes>::kWords;  // These hold half of a piece.
  const Encoding encoding = params.encodings[side];
  const Box &codes = params.inputs[side], &scales = params.inputs[encoding.scales];
  const Box& target = params.operands[side];
  const int rows = side ? w.extent[kCol] : w.extent[kRow];
  const int matrices = target.strides[kBatch] ? w.extent[kBatch] : 1;
  const ShortDivisor rows_per_matrix = params.deal.rows_per_matrix[side];
  const auto row_finder = [&](const Box& box) {
    return [start = start_of(box, w), batch = box.strides[kBatch],
            down = box.strides[kRow] + box.strides[kCol]](int matrix, int row) {
      return start + matrix * batch + row * down;
    };
  };
  const auto in_codes = row_finder(codes), in_scales = row_finder(scales);
  const auto in_target = row_finder(target);

  const int count = matrices * rows_per_matrix.value() * params.pieces_per_row.value();
#pragma unroll 1
  for (int index = threadIdx.x; index < count; index += blockDim.x) {
    const auto [all_rows, piece] = params.pieces_per_row.divide(index);
    const auto [matrix, row] = rows_per_matrix.divide(all_rows);
    if (row >= rows) continue;
    const int block = piece * Encoding::kPiece >> encoding.block_shift;
    const float scale =
        encoding.scales
            ? read_scale(in_scales(matrix, row) + block * scales.strides[kDepth], scales.dtype)
            : 1;
    uint32_t stored[2 * kWords];
    read_words(stored, in_codes(matrix, row) + piece * sizeof(stored));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[4] = {stored[half * kWords], stored[half * kWords + kWords - 1]};
      Decoder<kCodes>::convert(words, 0, scale, 0);
      set_shared(in_target(matrix, row) + (2 * piece + half) * kChunkBytes,
                 uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

JAXGEMM_DEVICE void decode_operands(const Params& params, const Window& w) {
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const Encoding& encoding = params.encodings[side];
    if (!encoding) continue;
    if (encoding.codes == DType::kE4M3) {
      decode<DType::kE4M3>(params, w, side);
    } else if (encoding.codes == DType::kE5M2) {
      decode<DType::kE5M2>(params, w, side);
    } else {
      decode<DType::kE2M1>(params, w, side);
    }
  }
}

}  // namespace jaxgemm::small
