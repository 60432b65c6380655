// The mainloop for a B that wgmma cannot read from shared memory: quantized weights, TF32 that is
// not K-major, and unaligned lines. The operands swap sides, and a Feed brings B through registers.
//
// The swap also suits few rows of A: they take wgmma's narrow side, which goes down to 16.
#pragma once

#include "sm90/load/pipeline.cuh"
#include "sm90/mainloop/slices.cuh"
#include "sm90/wgmma.cuh"

namespace jaxgemm::sm90 {

// A Feed has:
//   kElementBytes, kStepElements        of what wgmma multiplies
//   kRowBytes                           what TMA loads of one row of B in one step,
//   kCopiedRowBytes, Copier             and what the producer's idle warps copy, and how
//   check                               as a mainloop has it
//   with_reader(params, tile, row, f)   calls f(reader) for a warp's 16 rows of B, from `row`
// and a reader has a `Type`, `start_step(step, loaded, copied)` and `read(part, registers)`.
template <class Feed, int kRows, int kCols, int kSlices = 1>
class RegisterMainloop : public TileShape<kRows, kCols, /*kSwapsOperands=*/true, kSlices> {
  static constexpr int kLines = Feed::kStepElements * Feed::kElementBytes / kLineBytes;
  // Beside the widest sums there is room only for short parts.
  static constexpr int kMmasPerPart = kRows == 256 || kLines == 1 || kSlices > 1 ? 2 : 4;
  static constexpr int kParts = kLines * kMmasPerLine / kMmasPerPart;

 public:
  using Shape = TileShape<kRows, kCols, true, kSlices>;
  using Stage = StageLayout<kRows * kLines * kLineBytes, kCols * Feed::kRowBytes,
                            kCols * Feed::kCopiedRowBytes>;
  using Copier = typename Feed::template Copier<Stage, kCols>;
  static constexpr int kStepElements = Feed::kStepElements;
  static constexpr int kScaleBytes = 0;
  static constexpr bool kIsPlain = false;
  static_assert(Shape::kPasses == 1);

  static void check(const GemmProblem& problem) { Feed::check(problem); }

  JAXGEMM_DEVICE RegisterMainloop(const Params& params, const BlockRole& role, int warp)
      : params_(params),
        reader_(params, role, 0, Shape::slice_of(warp)),
        slice_(params, warp),
        first_b_(uniform(shared_memory() + kHeaderBytes + Stage::kABytes)),
        row_(Shape::fragment_down(warp, 0)) {}

  JAXGEMM_DEVICE void multiply(typename Shape::Accumulator& sums, const Tile& tile, int steps) {
#pragma unroll
    for (float& sum : sums[0]) sum = 0;
    pin(sums[0]);
    if (kSlices == 1 || slice_.first_step() < steps) {
      Feed::with_reader(params_, tile, row_, [&](auto feed) { sum_steps(feed, sums[0], steps); });
    }
    slice_.end_tile(sums[0], steps);
  }

 private:
  // Two sets of registers take turns, so one part of a step is read while another is multiplied.
  template <class Reader>
  JAXGEMM_DEVICE void sum_steps(Reader& feed, typename Shape::Fragment& sums, int steps) {
    uint32_t registers[2][kMmasPerPart][4];
    int step = slice_.first_step(), previous = 0;
#pragma unroll 1
    do {
      const int stage = reader_.acquire();
      const uint8_t* rows = first_b_ + stage * Stage::kBytes;
      feed.start_step(step, rows, rows + kCols * Feed::kRowBytes);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        feed.read(part, registers[part % 2]);
#pragma unroll
        for (auto& four : registers[part % 2]) pin(four);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kMmasPerPart; ++i) {
          const int mma = part * kMmasPerPart + i;
          const OperandTile<typename Reader::Type> line(reader_.a_address(stage),
                                                        mma / kMmasPerLine * kRows);
          issue_from_registers<typename Reader::Type>(registers[part % 2][i], line,
                                                      mma % kMmasPerLine, sums);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (part == 0) reader_.release(previous, /*held=*/step >= kSlices);
      }
      previous = stage;
    } while ((step += kSlices) < steps);
    cute::warpgroup_wait<0>();
    reader_.release(previous);
    pin(sums);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i] *= Reader::kUnit;
  }

  const Params& params_;
  StageReader<Stage, kSlices> reader_;
  Slice<Shape> slice_;
  const uint8_t* const first_b_;
  const int row_;
};

}  // namespace jaxgemm::sm90
