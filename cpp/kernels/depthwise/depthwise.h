// Depthwise convolution, channels last, in three spatial dimensions. Fewer are three with sizes of 1.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

enum class DepthwiseOp { kFprop, kDgrad, kWgrad };

struct DepthwiseArgs {
  DType type;  // Not float64.
  Tiling tiling;
  int batch, channels;
  WindowAxis axes[3];

  const void* a;  // fprop: x, dgrad: dy, wgrad: x.
  const void* b;  // The kernel, (*K, channels); wgrad: dy.
  void* out;

  // Of x, for the whole batch. Only SlidingFprop and SlidingBackward take one, in half types and for the
  // latter's windows.
  Prologue prologue;

  // The epilogue of fprop and dgrad. Each pointer may be null.
  const float* scale;
  const float* bias;
  const void* residual;
  Activation activation;
  float* moments;  // (3, channels)

  float* workspace;  // With moments: (3, tiling.blocks, channels). wgrad: (parts, *K, channels).
  int parts;
  int band_rows;  // The rows of y that a sliding window goes down.
};

constexpr int kDepthwiseAccessBytes = 8;

// The kernels count positions, weights and strips, but not elements, in 32 bits.
constexpr int64_t kDepthwiseIndexLimit = 1 << 30;
constexpr int kStrip = 8;  // The outputs that a thread of the general kernels makes at a time.

int64_t CountStrips(const DepthwiseArgs& args, DepthwiseOp op);

// Each of these sets the tiling, the parts and the band's rows.
void DivideStrips(DepthwiseArgs& args, DepthwiseOp op, bool with_moments, int cores);
void DivideSliding(DepthwiseArgs& args, DepthwiseOp op, bool with_moments, int cores);
void DivideSlidingBackward(DepthwiseArgs& args, int cores);

// Whether the sliding kernels take this window and these channels. `joined` is for SlidingBackward.
bool Slides(const DepthwiseArgs& args, bool joined);

cudaError_t StripsFprop(cudaStream_t stream, const DepthwiseArgs& args);
cudaError_t StripsDgrad(cudaStream_t stream, const DepthwiseArgs& args);
cudaError_t StripsWgrad(cudaStream_t stream, const DepthwiseArgs& args);

// Faster, for 2D windows without dilation: 3x3, 5x5 and 7x7, and the first two with a stride of 2. They take
// a tiling 2 channels wide, and no residual. Only fprop gives moments.
cudaError_t SlidingFprop(cudaStream_t stream, const DepthwiseArgs& args);
cudaError_t SlidingDgrad(cudaStream_t stream, const DepthwiseArgs& args);
cudaError_t SlidingWgrad(cudaStream_t stream, const DepthwiseArgs& args);

// A batch norm after the convolution, whose activation is that of the DepthwiseArgs.
struct NormBehind {
  const void* y;         // The convolution's result.
  const float* vectors;  // As in NormArgs.
  const float* correction;
  const float* gate;  // May be null.
  const void* x;
  void* kernel_gradient;
  float* sums;        // With a prologue: those of dx, and with vectors also of dx * (x - center).
  bool is_rectified;  // x has been through the prologue, which is a ReLU or a ReLU6 alone.
};

// dgrad and wgrad, for 3x3 and strided 5x5, from the gradient of the norm's result. `args` are dgrad's,
// with a workspace of (tiling.blocks, *K, channels). With a prologue, dx is the gradient before its
// activation, and the workspace goes on with (kNormSums, tiling.blocks, channels).
cudaError_t SlidingBackward(cudaStream_t stream, const DepthwiseArgs& args, const NormBehind& norm);

}  // namespace jcc
