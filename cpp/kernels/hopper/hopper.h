// Kernels for the tensor cores of sm90. All take bfloat16 and add in float32.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

constexpr int kHopperArchitecture = 90;
constexpr int kHopperChannelMultiple = 8;  // Bulk copies need rows of whole 16-byte pieces.

// activation(concatenate(sides) @ matrix * scale + shift + residual), rounded once.
struct ProductArgs {
  struct Side {
    const void* data;  // (rows, width)
    int width;
  };
  static constexpr int kMostSides = 3;

  int rows, columns;
  int tile_columns;        // 64, 128 or 256.
  Side sides[kMostSides];  // The unused have a width of 0.
  const void* matrix;      // (the sum of the widths, columns)
  const float* scale;      // Optional, as are the next two.
  const float* shift;
  const void* residual;
  Activation activation;
  void* out;
};

cudaError_t HopperProduct(cudaStream_t stream, const ProductArgs& args);

// fprop or dgrad of a 3x3 or 3x3x3 window without stride or dilation. In 3D it keeps the depth.
struct HaloArgs {
  int batch;
  WindowAxis axes[3];  // From what is read to what is written, so a dgrad's are mirrored.
  int channels_read;   // 32 or 64.
  int channels_written;
  bool transposed;  // dgrad.
  int cores;
  const void* in;
  const void* kernel;
  void* out;
};

// A block writes so many channels, and holds their weights in shared memory.
constexpr int HaloChannelsPerBlock(int depth_taps) { return depth_taps == 3 ? 32 : 64; }

cudaError_t HaloConvolve(cudaStream_t stream, const HaloArgs& args);

}  // namespace jcc
