// The calls of depthwise convolution. Its arrays are named by their roles: input x, kernel w and output y.
#include "handlers/call.h"
#include "kernels/depthwise/depthwise.h"
#include "kernels/norm/norm.h"

namespace jcc {
namespace {

struct Shapes {
  Shape x, w, y;
};

void CheckIndices(const DepthwiseArgs& args, const Shapes& shapes, DepthwiseOp op) {
  const WindowAxis& last = args.axes[2];
  // In floating point, since these products may not fit any integer.
  double largest =
      std::max({1.0 * last.stride * last.dilation * shapes.x.back() * ItemSize(args.type),
                1.0 * Product(shapes.x) / shapes.x.back() / last.input,
                1.0 * Product(shapes.y) / shapes.y.back() / last.output, 1.0 * Product(shapes.w)});
  for (const WindowAxis& axis : args.axes) {
    const double span = std::max(1.0 * axis.input, 1.0 * axis.output * axis.stride) + std::abs(axis.before);
    largest = std::max(largest, span + (axis.kernel + 1.0 * kStrip * axis.stride) * axis.dilation);
  }
  if (largest >= kDepthwiseIndexLimit || CountStrips(args, op) >= kDepthwiseIndexLimit) {
    throw Unsupported("the depthwise kernels need fewer than 2^30 rows, columns and weights");
  }
}

// Fills in the sizes, and returns the shapes that the arrays must have.
Shapes ReadSizes(const Call& call, DepthwiseOp op, DepthwiseArgs& args) {
  const Array& x = call.Leading("x", 3);
  const int64_t batch = x.shape.front(), channels = x.shape.back(), groups = call.Number("groups");
  if (groups != channels || call.Leading("w", 3).shape.back() != channels) {
    throw Unsupported(
        "the only convolution among our kernels is the depthwise one, with groups equal to the input's " +
        std::to_string(channels) + " channels; got groups=" + std::to_string(groups));
  }
  if (x.type == DType::kF64)
    throw Unsupported("the depthwise kernels take float16, bfloat16 and float32, not float64");
  if (call.Flag("wide")) throw Unsupported("the depthwise kernels give results of their operands' type");
  const int rank = call.GetAxes(args.axes);
  Shapes shapes{ImageShape(batch, args.axes, rank, &WindowAxis::input, channels),
                {},
                ImageShape(batch, args.axes, rank, &WindowAxis::output, channels)};
  for (int i = 3 - rank; i < 3; ++i) shapes.w.push_back(args.axes[i].kernel);
  shapes.w.insert(shapes.w.end(), {1, channels});
  args.type = x.type;
  args.batch = batch;
  args.channels = channels;
  CheckIndices(args, shapes, op);
  return shapes;
}

void RequireSliding(bool holds) {
  if (!holds) throw Unsupported("the sliding kernels take small square windows and even channels");
}

void TakePrologue(Call& call, const std::string& vectors, DepthwiseArgs& args) {
  args.prologue.activation = call.GetActivation("prologue_");
  if (ItemSize(args.type) != 2 || !Slides(args, true) || !IsCommon(args.prologue.activation.kind)) {
    throw Unsupported(
        "a depthwise prologue needs a half type, a 3x3 or strided 5x5 window and a common activation");
  }
  args.prologue.vectors = call.TakeIfGiven<float>(vectors, DType::kF32, {kVectorRows, args.channels});
}

template <DepthwiseOp kOp, bool kSliding, bool kHasPrologue = false>
Launcher Data(Call& call) {
  constexpr bool kForward = kOp == DepthwiseOp::kFprop;
  DepthwiseArgs args{};
  const Shapes shapes = ReadSizes(call, kOp, args);
  const Shape& result = kForward ? shapes.y : shapes.x;
  const bool with_moments = call.Has("moments");
  if (call.Flag("per_sample") || (with_moments && call.Find("moments").shape.size() == 3)) {
    throw Unsupported("our depthwise kernels take no norm for each sample");
  }
  if (kSliding) RequireSliding(Slides(args, false) && !call.Has("residual") && (kForward || !with_moments));
  if (kHasPrologue) TakePrologue(call, "vectors", args);
  (kSliding ? DivideSliding : DivideStrips)(args, kOp, with_moments, call.Cores());
  args.a = call.Take(kForward ? "x" : "y", args.type, kForward ? shapes.x : shapes.y);
  args.b = call.Take("w", args.type, shapes.w);
  args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {args.channels});
  args.bias = call.TakeIfGiven<float>("bias", DType::kF32, {args.channels});
  args.residual = call.TakeIfGiven("residual", args.type, result);
  args.activation = call.GetActivation();
  args.out = call.Take(kForward ? "y" : "x", args.type, result);
  if (with_moments) {
    args.moments = call.Take<float>("moments", DType::kF32, {kMomentFields, args.channels});
    const int64_t part_bytes = int64_t{kMomentFields} * args.channels * sizeof(float);
    args.workspace = static_cast<float*>(call.TakeWorkspace(args.tiling.blocks, part_bytes));
  }
  if (kSliding) return Bound(kForward ? SlidingFprop : SlidingDgrad, args);
  return Bound(kForward ? StripsFprop : StripsDgrad, args);
}

template <bool kSliding>
Launcher Filter(Call& call) {
  DepthwiseArgs args{};
  const Shapes shapes = ReadSizes(call, DepthwiseOp::kWgrad, args);
  if (kSliding) RequireSliding(Slides(args, false));
  (kSliding ? DivideSliding : DivideStrips)(args, DepthwiseOp::kWgrad, false, call.Cores());
  args.a = call.Take("x", args.type, shapes.x);
  args.b = call.Take("y", args.type, shapes.y);
  args.out = call.Take("w", args.type, shapes.w);
  args.workspace = static_cast<float*>(call.TakeWorkspace(args.parts, Product(shapes.w) * sizeof(float)));
  return Bound(kSliding ? SlidingWgrad : StripsWgrad, args);
}

Launcher NormBackward(Call& call) {
  DepthwiseArgs args{};
  const Shapes shapes = ReadSizes(call, DepthwiseOp::kDgrad, args);
  RequireSliding(Slides(args, true));
  DivideSlidingBackward(args, call.Cores());
  NormBehind norm{};
  args.a = call.Take("dy", args.type, shapes.y);
  norm.y = call.Take("y", args.type, shapes.y);
  norm.vectors = call.Take<float>("vectors", DType::kF32, {kVectorRows, args.channels});
  norm.correction = call.Take<float>("correction", DType::kF32, {kCorrectionRows, args.channels});
  norm.gate = call.TakeIfGiven<float>("gate", DType::kF32, {2, args.batch, args.channels});
  norm.x = call.Take("x", args.type, shapes.x);
  args.b = call.Take("w", args.type, shapes.w);
  args.activation = call.GetActivation();
  args.out = call.Take("dx", args.type, shapes.x);
  norm.kernel_gradient = call.Take("dw", args.type, shapes.w);
  int64_t part_size = Product(shapes.w);
  if (call.Has("sums")) {
    TakePrologue(call, "prologue_vectors", args);
    const int rows = call.Has("prologue_vectors") ? kNormSums : 1;
    norm.sums = call.Take<float>("sums", DType::kF32, {rows, args.channels});
    norm.is_rectified = call.Flag("is_rectified");
    part_size += kNormSums * args.channels;
  }
  args.workspace = static_cast<float*>(call.TakeWorkspace(args.tiling.blocks, part_size * sizeof(float)));
  return Bound(SlidingBackward, args, norm);
}

}  // namespace

std::vector<Kernel> DepthwiseKernels() {
  return {{"depthwise_fprop", "sliding", Data<DepthwiseOp::kFprop, true>},
          {"depthwise_fprop", "strips", Data<DepthwiseOp::kFprop, false>},
          {"depthwise_dgrad", "sliding", Data<DepthwiseOp::kDgrad, true>},
          {"depthwise_dgrad", "strips", Data<DepthwiseOp::kDgrad, false>},
          {"depthwise_wgrad", "sliding", Filter<true>},
          {"depthwise_wgrad", "strips", Filter<false>},
          {"prologue_fprop", "sliding", Data<DepthwiseOp::kFprop, true, true>},
          {"depthwise_norm_backward", "", NormBackward}};
}

}  // namespace jcc
