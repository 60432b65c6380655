// The vector family. Each pair of types, layout and alignment has a short kernel of its own, since
// fetching code would take as long as the product. They serve every width of tile.
#pragma once

#include <algorithm>
#include <vector>

#include "gemv/gemm_kernel.cuh"

namespace jaxgemm::gemv {

struct Variant {
  DType a, b;
  bool mn_major, aligned, interleaved;
  void (*(*load)())(Params);
};

template <DType kA, DType kB, bool kMnMajor, bool kAligned, bool kInterleaved = false>
constexpr Variant variant() {
  constexpr int kLength = kAligned ? 128 / bit_width(kB) : is_wide(kB) ? 1 : 8;
  using A = std::conditional_t < kAligned && !kMnMajor, AlignedRun<kA, kLength>, LooseRun < kA,
        kMnMajor ? 1 : kLength, /*kStrided=*/is_wide(kB) >>
      ;
  using B = std::conditional_t<kAligned, AlignedRun<kB, kLength, kMnMajor, kInterleaved>,
                               LooseRun<kB, kLength, kMnMajor>>;
  using Mainloop = std::conditional_t<kMnMajor, AcrossRows<A, B>, AlongRows<A, B>>;
  return {kA,           kB,
          kMnMajor,     kAligned,
          kInterleaved, [] { return load_kernel<gemm_kernel<Mainloop>, Gpu::kHopper>(); }};
}

template <DType kType>
void add_variants(std::vector<Variant>& all) {
  // A dense B may be MN-major, and a scaled one may meet bf16.
  constexpr bool kDense = is_wide(kType);
  constexpr DType kOther = kDense ? kType : DType::kBF16;
  all.insert(all.end(),
             {variant<kType, kType, false, true>(), variant<kType, kType, false, false>(),
              variant<kOther, kType, kDense, true>(), variant<kOther, kType, kDense, false>()});
  if constexpr (kType == DType::kE2M1) {
    all.insert(all.end(), {variant<kType, kType, false, true, true>(),
                           variant<kOther, kType, false, true, true>()});
  }
}

template <DType... kTypes>
std::vector<Variant> variants_of() {
  std::vector<Variant> all;
  (add_variants<kTypes>(all), ...);
  return all;
}

inline const std::vector<Variant> kVariants =
    variants_of<DType::kBF16, DType::kF16, DType::kF32, DType::kE4M3, DType::kE5M2, DType::kE2M1>();

inline void launch(const GemmProblem& p, const Schedule& s, cudaStream_t stream, int tile_cols) {
  const bool mn_major = is_mn_major(p), aligned = has_aligned_runs(p, tile_cols);
  const auto found = std::find_if(kVariants.begin(), kVariants.end(), [&](const Variant& v) {
    return v.a == p.a.dtype && v.b == p.b.dtype && v.mn_major == mn_major && v.aligned == aligned &&
           v.interleaved == p.b_interleaved;
  });
  const Params params(p, s, tile_cols);
  const int64_t tiles = p.out.total_rows() * params.tiles_across.value();
  launch_kernel(
      found->load(),
      {dim3(tiles * s.splits), kThreads, stream, 0, Start::kInOrder, s.splits > 1 ? s.splits : 0},
      params);
}

namespace family {

template <int kRows, int kCols>
struct vector {
  static_assert(kRows == 1 && kCols >= 2 && kCols <= kMaxTileCols && (kCols & (kCols - 1)) == 0);
  static constexpr int kTileCols = kCols;
};

}  // namespace family

template <class Family>
GemmKernel describe_kernel(std::string_view name) {
  return {name, [](const GemmProblem& p, const Schedule& s) { check(p, s, Family::kTileCols); },
          [] {
            for (const Variant& variant : kVariants) variant.load();
          },
          [](const GemmProblem& p, const Schedule& s, cudaStream_t stream) {
            launch(p, s, stream, Family::kTileCols);
          }};
}

}  // namespace jaxgemm::gemv
