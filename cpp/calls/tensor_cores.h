// The limits that our kernels for tensor cores share.
#pragma once

#include "calls/convolution.h"
#include "kernels/hopper/hopper.h"

namespace jcc {

inline void Require(bool holds, const std::string& limit) {
  if (!holds) throw Unsupported("except for depthwise convolution, " + limit);
}

inline void RequireHopper(const Call& call) {
  Require(call.Device().IsHopper(), "our fastest kernels need an sm90 GPU");
}

inline void RequireAmpere(const Call& call) {
  Require(call.Device().architecture >= 80, "our kernels need a GPU from sm80 on");
}

// Returns the pixels of an image that these kernels take.
inline int CheckImage(const Call& call, const std::string& name, DType type) {
  constexpr int64_t kMostPixels = 1 << 30, kMostChannels = 1 << 14;
  const Array& image = call.Leading(name, 2);
  const int64_t channels = image.shape.back(), pixels = Product(image.shape) / channels;
  Require(type != DType::kF64 && channels * ItemSize(type) % kPieceBytes == 0,
          "our kernels take a half type with channels in multiples of 8, or float32 in multiples of 4");
  Require(pixels < kMostPixels && channels <= kMostChannels, "our kernels take no image this large");
  return pixels;
}

struct HopperConvolution : Convolution {
  HopperConvolution(const Call& call, const std::string& read) : Convolution(call, read) {
    RequireHopper(call);
    RequireRoundedWeights(call);
    CheckImage(call, "x", type);
    CheckImage(call, "y", type);
  }
};

}  // namespace jcc
