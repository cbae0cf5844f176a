// What the calls share whose small square window slides down the image.
#pragma once

#include "calls/depthwise.h"

namespace jcc {

constexpr int kMostJoinedReach = 3;

inline Track TrackOf(const WindowAxis& axis, bool transposed) {
  if (!transposed) return {axis.input, axis.output, axis.output, -axis.before, 0};
  const int first_output = -((axis.before % axis.stride + axis.stride) % axis.stride);
  const int first_input = (axis.before + first_output) / axis.stride - (axis.kernel - 1) / axis.stride;
  const int units = CeilDiv(axis.input - first_output, axis.stride);
  return {axis.output, axis.input, units, first_input, first_output};
}

class SlidingCall : public DepthwiseCall {
 public:
  explicit SlidingCall(Call& call, const std::string& with_channels = "x")
      : DepthwiseCall(call, with_channels), taps(axes[2].kernel), stride(axes[2].stride) {
    const auto& [depth, height, width] = axes;
    const bool is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1 && depth.before == 0;
    const bool is_square = height.kernel == taps && height.stride == stride;
    const bool is_small = (stride <= 2 && (taps == 3 || taps == 5)) || (stride == 1 && taps == 7);
    Require(is_flat && is_square && is_small && height.dilation == 1 && width.dilation == 1 &&
            ins % kPair == 0);
    // As many as the registers hold.
    units = stride == 1 && (taps == 5 || (taps == 3 && ItemSize(type) == 2)) ? 8 : 4;
    resident_blocks = ResidentWindows(taps);
  }

  static void Require(bool holds) {
    if (!holds) throw Unsupported("the sliding kernels take small square windows and even channels");
  }

  // Larger windows are bound by arithmetic or by registers, and gain nothing from a norm's work.
  bool HasRoomForANorm() const { return CeilDiv(taps, stride) <= kMostJoinedReach; }

  Activation TakePrologue(const std::string& vectors) {
    if (type == DType::kF64 || !HasRoomForANorm()) {
      throw Unsupported(
          "a depthwise prologue needs a type of at most 32 bits, and a 3x3 or strided 5x5 window");
    }
    const Activation activation = call.GetActivation("prologue_activation");
    args.prologue.vectors = call.TakeIfGiven<float>(vectors, DType::kF32, {kVectorRows, ins});
    args.prologue.alpha = activation.alpha;
    return activation;
  }

  // For a kernel that would spill registers on some GPUs. Those wait for memory, whatever the bands' width.
  void NarrowBandsIfMemoryIsSlow() {
    if (call.Device().HasSlowMemory()) units = CeilDiv(units, 2);
  }

  // Cuts the image into bands, for a GPU that holds `resident` blocks of `per_block`. Returns the blocks.
  int64_t CutIntoBands(bool transposed, int per_block, int resident) {
    transposed_ = transposed;
    const int height = TrackOf(axes[1], transposed).units, width = TrackOf(axes[2], transposed).units;
    auto bands = [&](int rows) { return batch * CeilDiv(width, units) * CeilDiv(height, rows); };
    auto blocks = [&](int rows) { return CeilDiv(bands(rows), per_block); };
    // Short bands fill the last wave better, but each has to read its way in.
    auto steps = [&](int rows) {
      return CeilDiv(blocks(rows), resident) * (rows + CeilDiv(taps, stride) + 1);
    };
    band_rows_ = height;
    for (int count = 2; count <= 1 << 15; count = count < 16 ? count + 1 : 2 * count) {
      if (const int rows = CeilDiv(height, count); steps(rows) < steps(band_rows_)) band_rows_ = rows;
    }
    CheckIndex(bands(band_rows_));
    return blocks(band_rows_);
  }

  // The same, and shares the bands among blocks as `tiling` says.
  void Divide(bool transposed, bool reduces) {
    // Going down a stride, each unit loads four pixels of x, and as many again are on their way.
    if (!transposed && stride == 2 && resident_blocks > 1 && ItemSize(type) > 2) units = 2;
    tiling = Tiling::Across(ins, ItemSize(type), kPair * ItemSize(type), kMostDepthwiseLanes);
    const int resident = tiling.BlocksDown(ins, call.Sms() * resident_blocks);
    const int64_t blocks = CutIntoBands(transposed, tiling.BlockRows(), resident);
    // Each block of a reduction has a part to merge, so few take turns.
    const int most =
        reduces ? resident : tiling.BlocksDown(ins, call.Sms() * kResidentBlocks * kStreamingWaves);
    tiling.blocks = std::min<int64_t>(blocks, most);
  }

  // Once the bands are cut. Returns the launches that follow the kernel's.
  Launches TakeSumsIfGiven() {
    if (!call.Has("sums")) return {};
    float* sums = call.Take<float>("sums", DType::kF32, {1, batch, ins});
    const int parts = Params().bands / batch;
    const int64_t columns = int64_t{batch} * ins;
    args.workspace =
        parts == 1 ? sums : static_cast<float*>(call.TakeWorkspace(parts * columns * sizeof(float)));
    if (parts == 1) return {};
    return {MergeParts(Reduced::Sums(type, 1), DType::kF32, {args.workspace, parts, columns, sums})};
  }

  const char* Measured() const {
    return call.Has("moments") ? "kMoments" : call.Has("sums") ? "kSumsOfSamples" : "kNothing";
  }

  // With `goes_up`, the outputs are the finer grid.
  Argument Window(bool goes_up) const { return Apply("Window", {taps, stride, goes_up, units}); }

  Slide Params() const {
    const Track height = TrackOf(axes[1], transposed_), width = TrackOf(axes[2], transposed_);
    const Divisor across(CeilDiv(width.units, units)), down(CeilDiv(height.units, band_rows_));
    return {args, transposed_, height, width, band_rows_, across, down, batch * down.value * across.value};
  }

  const int taps, stride;
  int units;            // Of a row, for one thread.
  int resident_blocks;  // On each SM.
  Tiling tiling;

 private:
  bool transposed_;
  int band_rows_;
};

// With the 1x1 layer before it, in depthwise_widening.cc.
enum class Favouring { kWideBands, kManyWarps };
Launches WidenedDepthwise(Call& call, Favouring favouring);

}  // namespace jcc
