// The calls of the depthwise kernels that take any window.
#include <numeric>

#include "calls/depthwise.h"

namespace jcc {
namespace {

constexpr int kAccessBytes = 8;
constexpr int kMomentsWaves = 4;  // For a large problem. Each block leaves a part to merge.
constexpr int kLeastStripsPerPart = 8;

Strips StripsOf(int batch, int depth, int height, int width, int spacing) {
  const int phases = std::min(spacing, width), per_phase = (width - 1) / spacing / kStrip + 1;
  const int64_t count = int64_t{batch} * depth * height * phases * per_phase;
  DepthwiseCall::CheckIndex(count);
  return {Divisor(height), Divisor(phases), Divisor(per_phase),
          Divisor(depth),  spacing,         static_cast<uint32_t>(count)};
}

GatherAxis GatherOf(const WindowAxis& axis, bool transposed) {
  const int period = axis.stride / std::gcd(axis.stride, axis.dilation);
  const int input_step = transposed ? axis.dilation * period / axis.stride : axis.dilation;
  const int lift = (axis.kernel * axis.dilation + std::abs(axis.before)) / axis.stride + 1;
  const bool phased = transposed && axis.stride > 1;
  const int offset_back = axis.before + (phased ? lift * axis.stride : -(axis.kernel - 1) * axis.dilation);
  return {transposed ? axis.output : axis.input,
          transposed ? axis.input : axis.output,
          axis.kernel,
          axis.dilation,
          input_step,
          transposed ? -period : 1,
          transposed ? 1 : axis.stride,
          transposed ? offset_back : -axis.before,
          phased,
          Divisor(axis.stride),
          Divisor(period),
          Divisor(input_step),
          lift};
}

Tiling TilingOf(const DepthwiseCall& conv) {
  return Tiling::Across(conv.ins, ItemSize(conv.type), kAccessBytes, kMostDepthwiseLanes);
}

template <bool kTransposed>
Launches Data(Call& call) {
  DepthwiseCall conv(call);
  conv.RequireRoundedWeights(call);
  const Argument activation = conv.TakeData(kTransposed);
  const WindowAxis& last = conv.axes[2];
  const GatherAxis depth = GatherOf(conv.axes[0], kTransposed), height = GatherOf(conv.axes[1], kTransposed),
                   width = GatherOf(last, kTransposed);
  // The outputs in a strip of a dgrad must also meet the same taps.
  const int spacing = kTransposed ? std::lcm(last.stride, last.dilation) : last.dilation;
  const Strips strips = StripsOf(conv.batch, depth.outputs, height.outputs, width.outputs, spacing);

  Tiling tiling = TilingOf(conv);
  auto blocks_in = [&](int waves) {
    return tiling.BlocksDown(conv.ins, waves * call.Sms() * kResidentBlocks);
  };
  tiling.blocks = std::min<int64_t>(blocks_in(kStreamingWaves), CeilDiv(strips.count, tiling.BlockRows()));
  if (call.Has("moments")) {
    const bool is_large = tiling.blocks == blocks_in(kStreamingWaves);
    tiling.blocks = std::min(tiling.blocks, blocks_in(is_large ? kMomentsWaves : 1));
  }
  const Launches merge = conv.TakeMomentsIfGiven(tiling.blocks);
  const int stride = width.scale == 1 || (width.scale == 2 && tiling.width > 1) ? width.scale : kAnyStride;
  return Before(
      {Instance("depthwise/strips_data.cuh", "StripsDataKernel",
                {conv.type, tiling.width, stride, activation, call.Has("moments")}),
       tiling.Grid(conv.ins), tiling.Block(), StripsDataParams{conv.args, depth, height, width, strips}},
      merge);
}

Launches Filter(Call& call) {
  DepthwiseCall conv(call);
  const auto& [depth, height, width] = conv.axes;
  const int stride = width.stride > 2 ? kAnyStride : width.stride;
  // Of one row of the kernel, for one thread.
  const int most_taps = stride == 1 ? 7 : stride == 2 ? 5 : 1;
  const int taps = std::min(most_taps, std::max(3, width.kernel | 1));
  const int groups_per_row = CeilDiv(width.kernel, taps),
            groups = depth.kernel * height.kernel * groups_per_row;

  const Tiling tiling = TilingOf(conv);
  const int64_t single_rows =
      StripsOf(conv.batch, depth.output, height.output, width.output, width.dilation).count;
  const int64_t workers =
      int64_t{tiling.BlocksDown(conv.ins, call.Sms() * kResidentBlocks)} * tiling.BlockRows();
  int parts = std::max<int64_t>(1, std::min(workers / groups, single_rows / kLeastStripsPerPart));
  const Launches merge = conv.TakeFilter(parts);

  // Going down rows spares finding each strip, as long as every part is still left several turns.
  constexpr int kMostRows = 16, kLeastTurns = 6;
  const int most_rows = std::clamp<int64_t>(single_rows / parts / kLeastTurns, 1, kMostRows);
  const int bands = CeilDiv(height.output, most_rows), rows = CeilDiv(height.output, bands);
  const Strips strips = StripsOf(conv.batch, depth.output, bands, width.output, width.dilation);
  const int64_t blocks = CeilDiv(int64_t{parts} * groups, tiling.BlockRows());
  return Before(
      {Instance("depthwise/strips_filter.cuh", "StripsFilterKernel", {conv.type, tiling.width, stride, taps}),
       {tiling.BlocksAcross(conv.ins), std::min<int64_t>(blocks, kMostBlocks), CeilDiv(blocks, kMostBlocks)},
       tiling.Block(),
       StripsFilterParams{conv.args, strips, parts, groups_per_row, groups, rows}},
      merge);
}

}  // namespace

std::vector<Kernel> StripsKernels() {
  return {{"depthwise_fprop", "strips", Data<false>},
          {"depthwise_dgrad", "strips", Data<true>},
          {"depthwise_wgrad", "strips", Filter}};
}

}  // namespace jcc
