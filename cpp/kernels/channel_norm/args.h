// A norm over each pixel's channels. _passes/channel_norm.py defines both passes.
#pragma once

#include "kernels/common/basics.h"

namespace jcc {

constexpr int kChannelNormForwardBlocks = 3;  // On each SM.

// An image is (pixels, groups, channels), and each group has statistics of its own.
struct ChannelNormArgs {
  int64_t pixels;
  int groups, channels;
  double alpha;

  const void* x;
  const void* vectors;  // (rows, groups, channels), in the accumulator's type.
  const void* dy;
  const void* skip;  // A further gradient of x.

  void* out;        // y or dx.
  void* workspace;  // (rows, parts, groups, channels), of the vectors' gradients.
};

}  // namespace jcc
