// Resampling, channels last. _passes/resample.py defines what the kernel computes.
#pragma once

#include "kernels/common/indexing.h"

namespace jcc {

// A pixel that an output reads along one axis. A row of taps is filled up with sources of -1 and weights of
// 0.
struct alignas(8) Tap {
  int source;
  float weight;
};

struct ResampledAxis {
  int input, output, taps;
  const Tap* table;  // (output, taps)
};

struct ResampleArgs {
  int channels;
  ResampledAxis axes[3];
  Divisor across, down, deep;  // The threads' columns, and the result's rows and planes.
  uint32_t count;              // Of those, in all samples.
  const void* in;
  void* out;
};

}  // namespace jcc
