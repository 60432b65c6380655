#include "sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "common/error.h"
#include "sm90/tile_shape.h"

namespace jaxgemm::sm90 {
namespace {

constexpr int64_t kTmaAlignment = 16;

// Looked up through the runtime, so that the library loads on machines with no libcuda.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "finding the driver's TMA encoder");
  require(function != nullptr, "the driver has no TMA encoder: install NVIDIA driver 580 or later");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMapDataType type_of_size(int bytes, bool rounds_to_tf32) {
  return bytes == 1       ? CU_TENSOR_MAP_DATA_TYPE_UINT8
         : bytes == 2     ? CU_TENSOR_MAP_DATA_TYPE_UINT16
         : rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                          : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

}  // namespace

CUtensorMap make_tensor_map(const Matrix& m, int lines, int line_bytes, bool rounds_to_tf32) {
  static const auto encode = find_encoder();
  const int bits = bit_width(m.dtype), bytes = ceil_div(bits, 8);
  // An axis of size 1 is never stepped along, but its stride must still be a valid one.
  const auto stride = [&](int64_t elements) {
    return static_cast<cuuint64_t>(std::max(elements * bits / 8, kTmaAlignment));
  };
  const cuuint64_t sizes[] = {cuuint64_t(m.row_major() ? m.cols : m.rows) * bits / (8 * bytes),
                              cuuint64_t(m.row_major() ? m.rows : m.cols), cuuint64_t(m.inner),
                              cuuint64_t(m.outer)};
  const cuuint64_t strides[] = {stride(m.row_major() ? m.row_stride : m.col_stride),
                                stride(m.inner_stride), stride(m.outer_stride)};
  const cuuint32_t box[] = {cuuint32_t(line_bytes / bytes), cuuint32_t(lines), 1, 1};
  const cuuint32_t unit_steps[] = {1, 1, 1, 1};

  CUtensorMap map;
  const CUresult status =
      encode(&map, type_of_size(bytes, rounds_to_tf32), 4, m.data, sizes, strides, box, unit_steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             line_bytes == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             line_bytes < kLineBytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a TMA descriptor for ", m, " (error ", status,
          ")");
  return map;
}

}  // namespace jaxgemm::sm90
