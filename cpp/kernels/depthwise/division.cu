// How a depthwise convolution's work is shared among blocks.
#include "kernels/depthwise/sliding.cuh"

namespace jcc {
namespace {

constexpr int kMostLanes = 64;
constexpr int kMomentsWaves = 4;  // For a large problem. Each block leaves a part to merge.
constexpr int kLeastStripsPerPart = 8;

void DivideBands(DepthwiseArgs& args, bool transposed, int units, int resident_blocks, bool reduces,
                 int cores) {
  const int itemsize = ItemSize(args.type);
  Tiling& tiling = args.tiling = Tiling::Across(args.channels, itemsize, kPair * itemsize, kMostLanes);
  const int resident = tiling.BlocksDown(args.channels, cores * resident_blocks);
  const int height = Track(args.axes[1], transposed).units, width = Track(args.axes[2], transposed).units;
  const int reach = CeilDiv(args.axes[1].kernel, args.axes[1].stride);
  auto blocks = [&](int rows) {
    return CeilDiv(args.batch * CeilDiv(width, units) * CeilDiv(height, rows), tiling.BlockRows());
  };
  // Short bands fill the last wave better, but each has to read its way in.
  auto steps = [&](int rows) { return CeilDiv(blocks(rows), resident) * (rows + reach + 1); };
  args.band_rows = height;
  for (int count = 2; count <= 1 << 15; count = count < 16 ? count + 1 : 2 * count) {
    if (const int rows = CeilDiv(height, count); steps(rows) < steps(args.band_rows)) args.band_rows = rows;
  }
  // Each block of a reduction has a part to merge, so few take turns.
  const int most =
      reduces ? resident : tiling.BlocksDown(args.channels, cores * kResidentBlocks * kStreamingWaves);
  args.parts = tiling.blocks = std::min<int64_t>(blocks(args.band_rows), most);
}

}  // namespace

int64_t CountStrips(const DepthwiseArgs& args, DepthwiseOp op) {
  const bool transposed = op == DepthwiseOp::kDgrad;
  auto size = [&](int i) { return transposed ? args.axes[i].input : args.axes[i].output; };
  const Strips of_a_row(1, 1, 1, size(2), StripSpacing(args.axes[2], transposed));
  return int64_t{args.batch} * size(0) * size(1) * of_a_row.count;
}

void DivideStrips(DepthwiseArgs& args, DepthwiseOp op, bool with_moments, int cores) {
  Tiling& tiling = args.tiling =
      Tiling::Across(args.channels, ItemSize(args.type), kDepthwiseAccessBytes, kMostLanes);
  auto blocks_in = [&](int waves) {
    return tiling.BlocksDown(args.channels, waves * cores * kResidentBlocks);
  };
  const int64_t strips = CountStrips(args, op);
  tiling.blocks = std::min<int64_t>(blocks_in(kStreamingWaves), CeilDiv(strips, tiling.BlockRows()));
  if (with_moments) {
    const bool is_large = tiling.blocks == blocks_in(kStreamingWaves);
    tiling.blocks = std::min(tiling.blocks, blocks_in(is_large ? kMomentsWaves : 1));
  }
  const auto& [depth, height, width] = args.axes;
  const int64_t tap_groups =
      depth.kernel * height.kernel * CeilDiv(width.kernel, MostTapsPerThread(width.stride));
  const int64_t workers = int64_t{blocks_in(1)} * tiling.BlockRows();
  args.parts = std::max<int64_t>(1, std::min(workers / tap_groups, strips / kLeastStripsPerPart));
}

bool Slides(const DepthwiseArgs& args, bool joined) {
  const auto& [depth, height, width] = args.axes;
  const bool is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.before == 0;
  const bool is_square = height.kernel == width.kernel && height.stride == width.stride;
  const bool fits = !joined || CeilDiv(width.kernel, width.stride) <= kMostJoinedReach;
  const bool is_listed =
      AnyWindow([&](auto taps, auto stride) { return width.kernel == taps() && width.stride == stride(); });
  return is_flat && is_square && fits && is_listed && height.dilation == 1 && width.dilation == 1 &&
         args.channels % kPair == 0;
}

void DivideSliding(DepthwiseArgs& args, DepthwiseOp op, bool with_moments, int cores) {
  const WindowAxis& axis = args.axes[2];
  DivideBands(args, op == DepthwiseOp::kDgrad, UnitsAcross(axis.kernel, axis.stride, ItemSize(args.type)),
              ResidentWindows(axis.kernel), op == DepthwiseOp::kWgrad || with_moments, cores);
}

void DivideSlidingBackward(DepthwiseArgs& args, int cores) {
  DivideBands(args, true, kJoinedColumnsOfX / args.axes[2].stride, 1, true, cores);
}

}  // namespace jcc
