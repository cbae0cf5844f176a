// The input's gradient of a 1x1 convolution and the norm after it. _passes/gram_backward.py defines it.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

// All matrices are bfloat16 and stored by rows.
struct GramBackwardArgs {
  int64_t rows;
  int channels_in, channels_out;
  const void* g;       // (rows, channels_out)
  const void* x;       // (rows, channels_in)
  const void* matrix;  // (channels_out + 2 * channels_in, channels_in)
  const float* shift;  // (channels_in)
  void* dx;            // (rows, channels_in)
};

constexpr int kGramChannelMultiple = 8;     // Each copy moves 16 bytes.
constexpr int kGramLeastArchitecture = 80;  // The first with tensor cores for bfloat16.

cudaError_t GramBackward(cudaStream_t stream, const GramBackwardArgs& args);

}  // namespace jcc
