// The calls of the depthwise kernels whose small square window slides down the image.
#include "calls/depthwise.h"
#include "kernels/norm/args.h"

namespace jcc {
namespace {

// Going back through a norm, one block of wide bands is faster than two of narrow ones, which spill.
constexpr int kJoinedColumnsOfX = 8, kMostJoinedReach = 3;

Track TrackOf(const WindowAxis& axis, bool transposed) {
  if (!transposed) return {axis.input, axis.output, axis.output, -axis.before, 0};
  const int first_output = -((axis.before % axis.stride + axis.stride) % axis.stride);
  const int first_input = (axis.before + first_output) / axis.stride - (axis.kernel - 1) / axis.stride;
  const int units = CeilDiv(axis.input - first_output, axis.stride);
  return {axis.output, axis.input, units, first_input, first_output};
}

class SlidingCall : public DepthwiseCall {
 public:
  explicit SlidingCall(Call& call) : DepthwiseCall(call), taps(axes[2].kernel), stride(axes[2].stride) {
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

  // Cuts the image into bands, and shares them among blocks.
  void Divide(bool transposed, bool reduces) {
    transposed_ = transposed;
    tiling = Tiling::Across(ins, ItemSize(type), kPair * ItemSize(type), kMostDepthwiseLanes);
    const int resident = tiling.BlocksDown(ins, call.Sms() * resident_blocks);
    const int height = TrackOf(axes[1], transposed).units, width = TrackOf(axes[2], transposed).units;
    auto bands = [&](int rows) { return batch * CeilDiv(width, units) * CeilDiv(height, rows); };
    auto blocks = [&](int rows) { return CeilDiv(bands(rows), tiling.BlockRows()); };
    // Short bands fill the last wave better, but each has to read its way in.
    auto steps = [&](int rows) {
      return CeilDiv(blocks(rows), resident) * (rows + CeilDiv(taps, stride) + 1);
    };
    band_rows_ = height;
    for (int count = 2; count <= 1 << 15; count = count < 16 ? count + 1 : 2 * count) {
      if (const int rows = CeilDiv(height, count); steps(rows) < steps(band_rows_)) band_rows_ = rows;
    }
    CheckIndex(bands(band_rows_));
    // Each block of a reduction has a part to merge, so few take turns.
    const int most =
        reduces ? resident : tiling.BlocksDown(ins, call.Sms() * kResidentBlocks * kStreamingWaves);
    tiling.blocks = std::min<int64_t>(blocks(band_rows_), most);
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

template <bool kTransposed, bool kHasPrologue = false>
Launches Data(Call& call) {
  SlidingCall conv(call);
  const bool measures = call.Has("moments");
  conv.Require(!call.Has("residual") && !(kTransposed && measures));
  const Argument activation = conv.TakeData(kTransposed);
  const Argument before = kHasPrologue ? conv.TakePrologue("vectors").For(conv.type) : "void";
  conv.Divide(kTransposed, measures);
  const Launches merge = conv.TakeMomentsIfGiven(conv.tiling.blocks);
  return Before(
      {Instance("depthwise/sliding_data.cuh", "SlidingDataKernel",
                {conv.type, conv.Window(kTransposed && conv.stride > 1), before, activation, measures}),
       conv.tiling.Grid(conv.ins), conv.tiling.Block(), conv.Params()},
      merge);
}

Launches Filter(Call& call) {
  SlidingCall conv(call);
  conv.Divide(false, true);
  const Launches merge = conv.TakeFilter(conv.tiling.blocks);
  return Before(
      {Instance("depthwise/sliding_filter.cuh", "SlidingFilterKernel", {conv.type, conv.Window(false)}),
       conv.tiling.Grid(conv.ins), conv.tiling.Block(), conv.Params()},
      merge);
}

Launches NormBackward(Call& call) {
  SlidingCall conv(call);
  conv.Require(conv.HasRoomForANorm());
  // A prologue leaves no registers for so many columns of float32 in a 5x5 window.
  const bool is_crowded = call.Has("sums") && ItemSize(conv.type) > 2 && conv.taps > 3;
  conv.units = kJoinedColumnsOfX / conv.stride / (is_crowded ? 2 : 1);
  conv.resident_blocks = 1;
  conv.Divide(true, true);
  const Activation activation = call.GetActivation();
  const int channels = conv.ins;
  DepthwiseArgs& args = conv.args;
  NormBehind norm{};
  args.a = call.Take("dy", conv.type, conv.y);
  norm.y = call.Take("y", conv.type, conv.y);
  norm.vectors = call.Take<float>("vectors", DType::kF32, {kVectorRows, channels});
  norm.correction = call.Take<float>("correction", DType::kF32, {kCorrectionRows, channels});
  norm.gate = call.TakeIfGiven<float>("gate", DType::kF32, {2, conv.batch, channels});
  norm.x = call.Take("x", conv.type, conv.x);
  args.b = call.Take("w", conv.type, conv.w);
  args.alpha = activation.alpha;
  args.out = call.Take("dx", conv.type, conv.x);

  const bool has_prologue = call.Has("sums"), normalises = call.Has("prologue_vectors");
  const Argument before =
      has_prologue ? conv.TakePrologue("prologue_vectors").For(conv.type) : "Identity<float>";
  const char* row = !has_prologue               ? "PlainRow"
                    : normalises                ? "NormalisedRow"
                    : call.Flag("is_rectified") ? "RectifiedRow"
                                                : "ActivatedRow";
  int& parts = conv.tiling.blocks;
  const int64_t part_size = Product(conv.w) + (has_prologue ? kNormSums * channels : 0);
  args.workspace = static_cast<float*>(call.TakeWorkspace(parts, part_size * sizeof(float)));
  Launches merges = {conv.MergeWeights("dw", parts)};
  if (has_prologue) {
    if (args.workspace) norm.parts_of_sums = args.workspace + parts * Product(conv.w);
    const Reduced sums = Reduced::Sums(conv.type, normalises ? kNormSums : 1);
    void* out = call.Take("sums", DType::kF32, {sums.fields, channels});
    merges.push_back(MergeParts(sums, DType::kF32, {norm.parts_of_sums, parts, channels, out}));
  }
  return Before({Instance("depthwise/sliding_backward.cuh", "SlidingBackwardKernel",
                          {conv.type, conv.Window(true), activation.For(conv.type), row, before}),
                 conv.tiling.Grid(channels), conv.tiling.Block(), SlidingBackwardParams{conv.Params(), norm}},
                merges);
}

}  // namespace

std::vector<Kernel> SlidingKernels() {
  return {{"depthwise_fprop", "sliding", Data<false>},
          {"depthwise_dgrad", "sliding", Data<true>},
          {"depthwise_wgrad", "sliding", Filter},
          {"prologue_fprop", "sliding", Data<false, true>},
          {"depthwise_norm_backward", "", NormBackward}};
}

}  // namespace jcc
