// What the calls of convolutions share. Their arrays are named by their roles: x, w and y.
#pragma once

#include "calls/call.h"
#include "kernels/common/indexing.h"
#include "kernels/common/weights.h"

namespace jcc {

inline int Channels(const Call& call, const std::string& name) { return call.Find(name).shape.back(); }

struct Convolution {
  DType type;  // Of the operands.
  WindowAxis axes[3];
  Border borders[3];
  int batch, groups, ins, outs;  // The channels are those of all groups.
  Shape x, w, y;

  enum class Borders { kRefused, kTaken };

  // `read` names an image among the operands. The convolution's input has the channels of `with_channels`.
  Convolution(const Call& call, const std::string& read, Borders kinds = Borders::kRefused,
              const std::string& with_channels = "x") {
    const int rank = call.GetAxes(axes);
    const std::vector<double> numbers = call.Numbers("borders");
    for (int i = 0; i < rank; ++i)
      borders[3 - rank + i] = {int(numbers.at(3 * i)), int(numbers.at(3 * i + 1)),
                               int(numbers.at(3 * i + 2))};
    if (HasBorder() && kinds == Borders::kRefused) throw Unsupported("this kernel pads only with zeros");
    type = call.Leading(read, 3).type;
    batch = call.Leading("x", 3).shape.front();
    groups = call.Number("groups");
    ins = Channels(call, with_channels);
    outs = call.Leading("y", 3).shape.back();
    if (groups < 1 || ins % groups || outs % groups)
      throw std::runtime_error("the groups must divide the channels");
    x = ImageShape(batch, axes, rank, &WindowAxis::input, Channels(call, "x"));
    y = ImageShape(batch, axes, rank, &WindowAxis::output, outs);
    for (int i = 3 - rank; i < 3; ++i) w.push_back(axes[i].kernel);
    w.insert(w.end(), {ins / groups, outs});
  }

  // For a kernel that can round float32 weights.
  Weights TakeWeights(Call& call) const {
    const bool is_float32 = call.Find("w").type == DType::kF32;
    return {call.Take("w", is_float32 ? DType::kF32 : type, w), is_float32};
  }

  // For any other.
  void RequireRoundedWeights(const Call& call) const {
    if (call.Find("w").type != type) throw Unsupported("this kernel takes weights of its images' type");
  }

  bool HasBorder() const {
    return !std::all_of(borders, borders + 3, [](const Border& border) { return border.IsZeros(); });
  }

  // Whether each pixel of y is made from the same pixel of x alone.
  bool IsPointwise() const {
    return std::all_of(axes, axes + 3, [](const WindowAxis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.before == 0 && axis.input == axis.output;
    });
  }
};

}  // namespace jcc
