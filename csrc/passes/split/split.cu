// Scales each row of a float32 operand into f16's range, and rounds it to one or two parts.
//
// A row's scale follows from all of its elements, so a team of threads reads the row, agrees on its
// largest element, and only then writes it. The last chunk that a thread has read stays in its
// registers. That is usually all there is; the others come again, most from L2.
//
// The parts keep the operand's layout. If that is MN-major, a block needs several rows to read
// whole cache lines, so the team of a long row spans a cluster.
#include <cooperative_groups.h>

#include "common/convert.cuh"
#include "common/device.h"
#include "epilogue/fragment.cuh"
#include "passes/split/route.h"

namespace jaxgemm::split {
namespace {

constexpr int kMostThreads = 512;
constexpr int kVector = 4;     // A thread loads this many neighbouring elements at once,
constexpr int kVectors = 8;    // and this many of those vectors make its chunk.
constexpr int kLineLanes = 8;  // So many lanes read a cache line.
constexpr int kMostClusterSize = 8;
constexpr int kMostRows = kVector * kMostThreads / kPartRun;

struct Params {
  Operand operand;
  int depth;  // This is the operand's K, with its padding of zeros.
  // Each is a log2: of the threads in a block that share a row, of the number of such teams in a
  // block, and of the blocks in a cluster.
  int team_shift, teams_shift, cluster_shift;
  Divisor clusters_per_matrix, inner_batch;
  uint32_t* doubted;
};

using Vector = float[kVector];
using Chunk = Vector[kVectors];

// Loads a thread's vectors, which lie `step` apart along K. Elements outside the operand are zero.
template <bool kKMajor, bool kIsAligned>
struct RealReader {
  static JAXGEMM_DEVICE void load(Chunk& chunk, const Operand& operand, BatchIndex batch, int row,
                                  int k, int step) {
    const Matrix& m = operand.values;
    const float* source = m.at<const float>(batch, row, k);
    const int64_t stride = opaque(kKMajor ? step : step * m.col_stride);
    int depth_left = row < m.rows ? m.cols - k : 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i, source += stride, depth_left -= step) {
      Vector& vector = chunk[i];
      if constexpr (kIsAligned) {
        const float4 four =
            depth_left > 0 ? __ldg(reinterpret_cast<const float4*>(source)) : float4{};
        vector[0] = four.x, vector[1] = four.y, vector[2] = four.z, vector[3] = four.w;
      } else {
        const int count = kKMajor ? depth_left : depth_left > 0 ? m.rows - row : 0;
#pragma unroll
        for (int j = 0; j < kVector; ++j) vector[j] = j < count ? __ldg(source + j) : 0;
      }
    }
  }
};

template <bool kKMajor>
struct ComplexReader {
  static JAXGEMM_DEVICE void load(Chunk& chunk, const Operand& operand, BatchIndex batch, int row,
                                  int k, int step) {
    load_vectors<kKMajor>(chunk, operand.real_form, operand.values, batch, row, k, opaque(step));
  }
};

JAXGEMM_DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// Unlike fmaxf, this keeps NaN.
JAXGEMM_DEVICE float larger_magnitude(float largest, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
  return largest;
}

// Returns log2 of RowScale::root, given the bits of the row's largest magnitude. The scale takes
// that into [2^14, 2^16), but never above f16's largest number, which is just under the top.
JAXGEMM_DEVICE int root_exponent(uint32_t largest) {
  constexpr uint32_t kLastPlaceOfF16 = 1 << 13;
  return (static_cast<int>((largest + kLastPlaceOfF16) >> 23) - 127 - 14) >> 1;
}

template <int kParts>
JAXGEMM_DEVICE int position_of_part(int k) {
  return kParts == 1 ? k : position_of_high_part(k);
}

// Returns the last of a chunk's elements from `first` on, `kStride` apart, that has this magnitude,
// or -1 if none has.
template <int kStride>
JAXGEMM_DEVICE int find(const Chunk& chunk, int first, float magnitude) {
  int found = -1;
#pragma unroll
  for (int i = first; i < kVectors * kVector; i += kStride)
    found = fabsf(chunk[i / kVector][i % kVector]) == magnitude ? i : found;
  return found;
}

// Returns the loss of a chunk's elements from `first` on, `kStride` apart, which are of one row.
//
// An element below f16's normal range has an error that is no small part of it. With two parts, the
// product of low parts that is left out adds to that error. The unit of a loss is such that, with
// kLeastSumPerLoss, the guard keeps these errors under 2^-12 or 2^-22 of the sum of |a||b|.
template <int kParts, int kStride>
JAXGEMM_DEVICE uint32_t loss_of(const Chunk& chunk, int first, int exponent) {
  constexpr float kUnit = kParts == 1 ? 0x1p-29f : 0x1p-39f;
  const float least_normal = power_of_two(exponent - 14) * power_of_two(exponent);
  // Most chunks lose nothing, which takes few instructions to see. Doubling a float's bits drops
  // its sign, and subtracting 1 then makes zero the largest.
  uint32_t least = UINT32_MAX;
#pragma unroll
  for (int i = first; i < kVectors * kVector; i += kStride)
    least = min(least, 2 * __float_as_uint(chunk[i / kVector][i % kVector]) - 1);
  if (least >= 2 * __float_as_uint(least_normal)) return 0;

  const float inverse = power_of_two(-exponent);
  const auto error_of = [](float x) { return fabsf(x - __half2float(__float2half_rn(x))); };
  float loss = 0;
#pragma unroll
  for (int i = first; i < kVectors * kVector; i += kStride) {
    const float size = fabsf(chunk[i / kVector][i % kVector]);
    const float low = error_of(size * inverse * inverse);
    const float error = kParts == 1 ? low : (low + error_of(low * kLowPartGain)) / kLowPartGain;
    // The addend stands for an element that is lost even before it is rounded.
    if (size > 0 && size < least_normal) loss += error / kUnit + 0x1p-20f;
  }
  return __float2uint_ru(loss);
}

template <int kParts>
JAXGEMM_DEVICE void store_parts(const Vector& scaled, __half* target, int64_t to_low_part) {
  const auto pack = [](const float* x) {
    return uint2{pack_pair<DType::kF16>(x[0], x[1]), pack_pair<DType::kF16>(x[2], x[3])};
  };
  const uint2 high = pack(scaled);
  *reinterpret_cast<uint2*>(target) = high;
  if constexpr (kParts == 2) {
    const float2 first = unpack_pair<DType::kF16>(high.x), last = unpack_pair<DType::kF16>(high.y);
    Vector low = {first.x, first.y, last.x, last.y};
#pragma unroll
    for (int i = 0; i < kVector; ++i) low[i] = (scaled[i] - low[i]) * kLowPartGain;
    *reinterpret_cast<uint2*>(target + to_low_part) = pack(low);
  }
}

// Makes each of the cluster's blocks know the largest of their values, for each row.
JAXGEMM_DEVICE void share_in_cluster([[maybe_unused]] uint32_t* largest, [[maybe_unused]] int rows,
                                     [[maybe_unused]] int size) {
#if __CUDA_ARCH__ >= 900
  if (size == 1) return;
  const auto cluster = cooperative_groups::this_cluster();
  cluster.sync();
  uint32_t own = 0;
  if (threadIdx.x < rows) {
#pragma unroll
    for (int rank = 0; rank < kMostClusterSize; ++rank)
      own = max(own, *cluster.map_shared_rank(largest + threadIdx.x, rank & (size - 1)));
  }
  cluster.sync();
  if (threadIdx.x < rows) largest[threadIdx.x] = own;
#endif
}

template <int kParts, bool kKMajor, class Reader>
__global__ void __launch_bounds__(kMostThreads, 2)
    split_kernel(const __grid_constant__ Params params) {
  let_next_kernel_start();  // The other operand's pass follows, or the product.
  constexpr int kOwnRows = kKMajor ? 1 : kVector, kOwnDepth = kVector / kOwnRows;
  const Operand& operand = params.operand;
  const int team = 1 << params.team_shift, teams = 1 << params.teams_shift;
  const int cluster_size = kKMajor ? 1 : 1 << params.cluster_shift, rows = teams * kOwnRows;
  const int rank = blockIdx.x & (cluster_size - 1);
  const auto [matrix, cluster] =
      params.clusters_per_matrix.divide(blockIdx.x >> params.cluster_shift);
  const auto [outer, inner] = params.inner_batch.divide(matrix);
  const BatchIndex batch{outer, inner};
  // Neighbouring threads lie along the contiguous axis.
  const int member = kKMajor ? threadIdx.x & (team - 1) : threadIdx.x >> params.teams_shift;
  const int slot =
      kKMajor ? threadIdx.x >> params.team_shift : kVector * (threadIdx.x & (teams - 1));
  const int row = cluster * rows + slot;
  const int step = team * kOwnDepth, chunk_step = cluster_size * kVectors * step;
  RowScale* const scales = reinterpret_cast<RowScale*>(operand.scales.at<float>(batch));
  const int kept_row = cluster * rows + threadIdx.x;
  const bool keeps_scale = rank == 0 && threadIdx.x < rows && kept_row < operand.values.rows;

  __shared__ uint32_t largest[kMostRows];
  if (threadIdx.x < rows) largest[threadIdx.x] = 0;
  if (keeps_scale) scales[kept_row] = {};
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.doubted = 0;
  __syncthreads();

  Chunk chunk;
  float own_largest[kOwnRows] = {};
  int k = rank * kVectors * step + member * kOwnDepth;
#pragma unroll 1
  for (;; k += chunk_step) {
    Reader::load(chunk, operand, batch, row, k, step);
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) {
      float& own = own_largest[i % kOwnRows];
      own = larger_magnitude(own, chunk[i / kVector][i % kVector]);
    }
    if (k + chunk_step >= params.depth) break;
  }
  // Where neighbours share a row, one lane speaks for a few. As integers, magnitudes keep their
  // order, and infinity and NaN come last.
#pragma unroll
  for (int lanes = 1; kKMajor && lanes < kLineLanes; lanes *= 2) {
    own_largest[0] =
        larger_magnitude(own_largest[0], __shfl_xor_sync(kAllLanes, own_largest[0], lanes));
  }
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    if (!kKMajor || member % kLineLanes == 0)
      atomicMax(&largest[slot + i], __float_as_uint(own_largest[i]));
  }
  share_in_cluster(largest, rows, cluster_size);
  __syncthreads();

  if (keeps_scale) {
    const uint32_t bits = largest[threadIdx.x];
    scales[kept_row].root = bits == 0              ? 0
                            : bits < kInfinityBits ? power_of_two(root_exponent(bits))
                                                   : __uint_as_float(kNanBits);
  }
  bool holds_peak[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    holds_peak[i] = own_largest[i] > 0 && __float_as_uint(own_largest[i]) == largest[slot + i];
#pragma unroll 1
  while (row < operand.values.rows) {
    float inverses[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int exponent = root_exponent(largest[slot + i]);
      inverses[i] = power_of_two(-exponent);
      // A sum or a maximum of integers is the same in any order.
      if (holds_peak[i]) {
        const int at = find<kOwnRows>(chunk, i, __uint_as_float(largest[slot + i]));
        const int peak = k + at / kVector * step + at % kOwnDepth;
        if (at >= 0) atomicMax(&scales[row + i].peak, position_of_part<kParts>(peak));
      }
      if (const uint32_t loss = loss_of<kParts, kOwnRows>(chunk, i, exponent))
        atomicAdd(&scales[row + i].loss, loss);
    }
    __half* target = operand.parts.at<__half>(batch, row, position_of_part<kParts>(k));
    const int64_t along_k = kKMajor ? 1 : operand.parts.col_stride;
    int depth_left = params.depth - k;
#pragma unroll
    for (int i = 0; i < kVectors; ++i, target += kParts * step * along_k, depth_left -= step) {
      Vector scaled;
#pragma unroll
      for (int j = 0; j < kVector; ++j)
        scaled[j] = chunk[i][j] * inverses[j % kOwnRows] * inverses[j % kOwnRows];
      if (depth_left > 0) store_parts<kParts>(scaled, target, kPartRun * along_k);
    }
    if ((k -= chunk_step) < 0) break;
    Reader::load(chunk, operand, batch, row, k, step);
  }
  // The second operand's pass runs beside the first's. The product waits only for the second, which
  // therefore must not end sooner.
  if (blockIdx.x == gridDim.x - 1) await_earlier_kernels();
}

enum class Source { kAligned, kUnaligned, kComplex };

template <int kParts, bool kKMajor>
auto loaded_kernel(Source source) {
  if (source == Source::kComplex)
    return load_kernel<split_kernel<kParts, kKMajor, ComplexReader<kKMajor>>>();
  const bool is_aligned = source == Source::kAligned;
  return is_aligned ? load_kernel<split_kernel<kParts, kKMajor, RealReader<kKMajor, true>>>()
                    : load_kernel<split_kernel<kParts, kKMajor, RealReader<kKMajor, false>>>();
}

auto loaded_kernel(int part_count, bool k_major, Source source) {
  if (part_count == 1)
    return k_major ? loaded_kernel<1, true>(source) : loaded_kernel<1, false>(source);
  return k_major ? loaded_kernel<2, true>(source) : loaded_kernel<2, false>(source);
}

int ceil_log2(int value) { return value > 1 ? 32 - __builtin_clz(value - 1) : 0; }

void launch_operand(const Route& route, const Operand& operand, Start start, cudaStream_t stream) {
  const Matrix& values = operand.values;
  const bool k_major = operand.parts.row_major();
  const int depth = round_up(values.cols, kPartRun);
  // A team of 2^wanted threads would hold its rows in one chunk.
  const int wanted = ceil_log2(ceil_div(depth, k_major ? kVectors * kVector : kVectors));
  const int block_shift = ceil_log2(kMostThreads) - (k_major && 1 << wanted < kMostThreads);
  // A thread's vectors must lie a whole number of runs apart.
  const int team_shift =
      k_major ? std::clamp(wanted, ceil_log2(kLineLanes), block_shift)
              : std::clamp(wanted, ceil_log2(kPartRun), block_shift - ceil_log2(kLineLanes));
  const bool has_clusters = !k_major && major_version() >= 9;
  const int cluster_shift =
      has_clusters ? std::clamp(wanted - team_shift, 0, ceil_log2(kMostClusterSize)) : 0;
  const int teams_shift = block_shift - team_shift;
  const int clusters = ceil_div(values.rows, (k_major ? 1 : kVector) << teams_shift);
  const bool is_aligned = has_aligned_contiguous_rows(values) && values.row_major() == k_major;
  const Source source = operand.real_form ? Source::kComplex
                        : is_aligned      ? Source::kAligned
                                          : Source::kUnaligned;
  launch_kernel(loaded_kernel(route.part_count, k_major, source),
                {dim3(values.batch_size() * clusters << cluster_shift), 1 << block_shift, stream, 0,
                 start, cluster_shift > 0 ? 1 << cluster_shift : 0},
                Params{operand, depth, team_shift, teams_shift, cluster_shift, Divisor(clusters),
                       Divisor(values.inner), route.doubted});
}

}  // namespace

void load_split() {
  for (int variant = 0; variant < 12; ++variant)
    loaded_kernel(1 + variant % 2, variant & 2, Source(variant / 4));
}

void launch_split(const Route& route, cudaStream_t stream) {
  launch_operand(route, route.a, Start::kInOrder, stream);
  if (!route.shares_workspace()) launch_operand(route, route.b, Start::kEarly, stream);
}

}  // namespace jaxgemm::split
