// Convolutions on the tensor cores of sm90 that fetch a window of the image once, for all its taps. cuDNN
// fetches it again for each tap, so with few channels it waits for the L2 cache.
#pragma once

#include "kernels/halo/schedules.h"

namespace jcc {

// fprop or dgrad. Only the first three arrays are required.
struct HaloDataArgs {
  const void* in;
  const void* kernel;
  void* out;
  Prologue prologue;   // fprop applies it to `in`, and dgrad goes back through it.
  const void* source;  // For dgrad, what the prologue was applied to.
  const float* scale;
  const float* shift;
  const void* residual;
  Activation activation;
  float* reduced;   // (fields, channels), with the batch between the two if the shape is `per_sample`.
  void* workspace;  // As much again for each of the schedule's blocks.
};

// out = activation(convolution * scale + shift + residual)
cudaError_t HaloConvolve(cudaStream_t stream, const DataSchedule& schedule, const HaloDataArgs& args);

// The same, and reduced = the moments of out.
cudaError_t HaloConvolveWithMoments(cudaStream_t stream, const DataSchedule& schedule,
                                    const HaloDataArgs& args);

// For a prologue without vectors: out = the gradient of its input + residual.
cudaError_t HaloThroughActivation(cudaStream_t stream, const DataSchedule& schedule,
                                  const HaloDataArgs& args);

// For one with vectors: out = the gradient of its result, and reduced = what NormBackwardReduce makes of it.
cudaError_t HaloWithNormSums(cudaStream_t stream, const DataSchedule& schedule, const HaloDataArgs& args);

struct HaloFilterArgs {
  const void* x;
  const void* dy;
  Prologue prologue;  // Applied to x.
  void* dw;
  bool wide;         // dw is float32.
  float* dy_sums;    // Optional. The gradient of a bias.
  float* workspace;  // The schedule's PartBytes for each of its blocks.
};

cudaError_t HaloFilterGradient(cudaStream_t stream, const FilterSchedule& schedule,
                               const HaloFilterArgs& args);

// Its last step.
cudaError_t MergeFilterParts(cudaStream_t stream, const FilterSchedule& schedule, const HaloFilterArgs& args);

}  // namespace jcc
