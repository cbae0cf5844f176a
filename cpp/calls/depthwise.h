// What the calls of both kinds of depthwise kernel share.
#pragma once

#include "calls/convolution.h"
#include "kernels/depthwise/args.h"

namespace jcc {

constexpr int kMostDepthwiseLanes = 64;
constexpr int64_t kDepthwiseIndexLimit = 1 << 30;

struct DepthwiseCall : Convolution {
  // `with_channels` is y where another layer comes between x and the convolution.
  explicit DepthwiseCall(Call& call, const std::string& with_channels = "x")
      : Convolution(call, "x", Borders::kRefused, with_channels), call(call) {
    if (groups != ins || groups != outs) {
      throw Unsupported(
          "the only convolution among our kernels is the depthwise one, with groups equal to the input's " +
          std::to_string(ins) + " channels; got groups=" + std::to_string(groups));
    }
    if (type == DType::kF64)
      throw Unsupported("the depthwise kernels take float16, bfloat16 and float32, not float64");
    if (call.Flag("wide")) throw Unsupported("the depthwise kernels give results of their operands' type");
    const WindowAxis& last = axes[2];
    // In floating point, since these products may not fit any integer.
    CheckIndex(std::max({1.0 * last.stride * last.dilation * ins * ItemSize(type),
                         1.0 * Product(x) / ins / last.input, 1.0 * Product(y) / outs / last.output,
                         1.0 * Product(w)}));
    for (const WindowAxis& axis : axes) {
      const double span = std::max(1.0 * axis.input, 1.0 * axis.output * axis.stride) + std::abs(axis.before);
      CheckIndex(span + (axis.kernel + 1.0 * kStrip * axis.stride) * axis.dilation);
    }
    args = {batch, ins, {axes[0], axes[1], axes[2]}};
  }

  static void CheckIndex(double largest) {
    if (largest >= kDepthwiseIndexLimit) {
      throw Unsupported("the depthwise kernels need fewer than 2^30 rows, columns and weights");
    }
  }

  // The arrays of fprop or dgrad, but for the moments. Returns the epilogue's activation.
  Argument TakeData(bool transposed) {
    if (call.Flag("per_sample") || (call.Has("moments") && call.Find("moments").shape.size() == 3)) {
      throw Unsupported("our depthwise kernels take no norm for each sample");
    }
    const Activation activation = call.GetActivation();
    const Shape& result = transposed ? x : y;
    args.a = call.Take(transposed ? "y" : "x", type, transposed ? y : x);
    args.kernel = TakeWeights(call);
    args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {ins});
    args.bias = call.TakeIfGiven<float>("bias", DType::kF32, {ins});
    args.residual = call.TakeIfGiven("residual", type, result);
    args.alpha = activation.alpha;
    args.out = call.Take(transposed ? "x" : "y", type, result);
    return activation.For(type);
  }

  // These two take a workspace, and return the launches that follow the kernel's.
  Launches TakeMomentsIfGiven(int& parts) {
    if (!call.Has("moments")) return {};
    args.workspace =
        static_cast<float*>(call.TakeWorkspace(parts, int64_t{kMomentFields} * ins * sizeof(float)));
    void* moments = call.Take("moments", DType::kF32, {kMomentFields, ins});
    return {MergeParts(Reduced::Moments(type), DType::kF32, {args.workspace, parts, ins, moments})};
  }

  Launches TakeFilter(int& parts) {
    args.a = call.Take("x", type, x);
    args.dy = call.Take("y", type, y);
    args.workspace = static_cast<float*>(call.TakeWorkspace(parts, Product(w) * sizeof(float)));
    return {MergeWeights("w", parts)};
  }

  Launch MergeWeights(const std::string& name, int parts) {
    return MergeParts(Reduced::Sums(type, 1), type,
                      {args.workspace, parts, Product(w), call.Take(name, type, w)});
  }

  Call& call;
  DepthwiseArgs args;
};

}  // namespace jcc
