// What the calls of our kernels for tensor cores share. A convolution's arrays are named by their roles: x, w
// and y.
#pragma once

#include "handlers/call.h"
#include "kernels/hopper/hopper.h"

namespace jcc {

inline void Require(bool holds, const std::string& limit) {
  if (!holds) throw Unsupported("except for depthwise convolution, " + limit);
}

inline void RequireHopper(const Call& call) {
  Require(call.Number("architecture") == kHopperArchitecture, "our fastest kernels need an sm90 GPU");
}

inline int Channels(const Call& call, const std::string& name) { return call.Find(name).shape.back(); }

// Returns the pixels of an image that these kernels take.
inline int CheckImage(const Call& call, const std::string& name) {
  constexpr int64_t kMostPixels = 1 << 30, kMostChannels = 1 << 14;
  const Array& image = call.Leading(name, 2);
  const int64_t channels = image.shape.back(), pixels = Product(image.shape) / channels;
  Require(ItemSize(image.type) == 2 && channels % kHopperChannelMultiple == 0,
          "our kernels take bfloat16 or float16, with channels in multiples of 8");
  Require(pixels < kMostPixels && channels <= kMostChannels, "our kernels take no image this large");
  return pixels;
}

struct DenseConv {
  DType type;
  WindowAxis axes[3];
  int batch, groups, ins, outs;  // The channels are those of all groups.
  Shape x, w, y;

  explicit DenseConv(const Call& call) {
    RequireHopper(call);
    CheckImage(call, "x");
    CheckImage(call, "y");
    const int rank = call.GetAxes(axes);
    type = call.Find("x").type;
    batch = call.Find("x").shape.front();
    groups = call.Number("groups");
    ins = Channels(call, "x");
    outs = Channels(call, "y");
    if (groups < 1 || ins % groups || outs % groups)
      throw std::runtime_error("the groups must divide the channels");
    x = ImageShape(batch, axes, rank, &WindowAxis::input, ins);
    y = ImageShape(batch, axes, rank, &WindowAxis::output, outs);
    for (int i = 3 - rank; i < 3; ++i) w.push_back(axes[i].kernel);
    w.insert(w.end(), {ins / groups, outs});
  }

  // Whether each pixel of y is made from the same pixel of x alone.
  bool IsPointwise() const {
    return std::all_of(axes, axes + 3, [](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.input == axis.output;
    });
  }
};

}  // namespace jcc
