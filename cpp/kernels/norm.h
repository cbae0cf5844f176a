// The four passes of batch norm. _core/norm_passes.py defines what each computes.
#pragma once

#include "kernels/launch.h"

namespace jcc {

enum VectorRow { kCenter, kGain, kShift, kSumWeight, kCrossWeight };

// Data is a (rows, columns) matrix. A row holds one pixel, or several when that lets odd channel counts
// use wide accesses. Per-channel values have the accumulator's type.
struct NormArgs {
  DType type;
  Tiling tiling;
  int64_t rows, columns, channels;
  Activation activation;
  bool inplace;  // In the backward passes, x holds the forward output.

  const void* x;
  const void* dy;
  const void* vectors;   // Rows of center, gain, shift and, for the last pass, the two sums' weights.
  const void* sums;      // The last pass's: the result of the one before.
  const void* residual;  // May be null.
  const bool* mask;      // May be null. One value per row, or at a width of 1 per element.
  bool mask_per_row;

  void* out;        // y, g or dx. May be the same memory as x or dy.
  void* reduced;    // (3, channels) moments or (2, channels) sums.
  void* workspace;  // (3 or 2, tiling.blocks, columns).
};

constexpr int kNormAccessBytes = 16;

cudaError_t NormStatistics(cudaStream_t stream, const NormArgs& args);
cudaError_t NormApply(cudaStream_t stream, const NormArgs& args);
cudaError_t NormBackwardReduce(cudaStream_t stream, const NormArgs& args);
cudaError_t NormBackwardApply(cudaStream_t stream, const NormArgs& args);

}  // namespace jcc
