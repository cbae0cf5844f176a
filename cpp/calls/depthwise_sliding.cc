// The calls of the depthwise kernels whose small square window slides down the image.
#include "calls/depthwise_sliding.h"

#include "kernels/norm/args.h"

namespace jcc {
namespace {

// Going back through a norm, one block of wide bands is faster than two of narrow ones, which spill.
constexpr int kJoinedColumnsOfX = 8;

template <bool kTransposed, bool kHasPrologue = false>
Launches Data(Call& call) {
  SlidingCall conv(call);
  const bool measures = call.Has("moments");
  conv.Require(!call.Has("residual") && !(kTransposed && measures));
  const Argument activation = conv.TakeData(kTransposed);
  const Argument before = kHasPrologue ? conv.TakePrologue("vectors").For(conv.type) : "void";
  if (measures && conv.resident_blocks > 1 && ItemSize(conv.type) == 2) conv.NarrowBandsIfMemoryIsSlow();
  conv.Divide(kTransposed, measures);
  const Launches merge = measures ? conv.TakeMomentsIfGiven(conv.tiling.blocks) : conv.TakeSumsIfGiven();
  return Before({Instance("depthwise/sliding_data.cuh", "SlidingDataKernel",
                          {conv.type, conv.Window(kTransposed && conv.stride > 1), before, activation,
                           conv.Measured()}),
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
  if (call.Has("sums")) conv.NarrowBandsIfMemoryIsSlow();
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
  args.kernel = conv.TakeWeights(call);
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
          {"squeezed_fprop", "", Data<false>},
          {"widened_depthwise", "wide_bands",
           [](Call& call) { return WidenedDepthwise(call, Favouring::kWideBands); }},
          {"widened_depthwise", "many_warps",
           [](Call& call) { return WidenedDepthwise(call, Favouring::kManyWarps); }},
          {"depthwise_norm_backward", "", NormBackward}};
}

}  // namespace jcc
