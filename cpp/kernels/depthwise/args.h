// Depthwise convolution, channels last, in three spatial dimensions. Fewer are three with sizes of 1.
//
// The kernels count positions, weights and strips, but not elements, in 32 bits.
#pragma once

#include "kernels/common/indexing.h"
#include "kernels/common/weights.h"

namespace jcc {

struct DepthwiseArgs {
  int batch, channels;
  WindowAxis axes[3];

  const void* a;   // fprop: x, dgrad: dy, wgrad: x.
  const void* dy;  // Only for wgrad.
  Weights kernel;  // (*K, channels). Only sliding windows round it.
  void* out;

  PrologueArgs prologue;  // Of x, for the whole batch. Only sliding windows take one.

  // The epilogue of fprop and dgrad. Each pointer may be null.
  const float* scale;
  const float* bias;
  const void* residual;
  float alpha;

  // With moments: (3, blocks, channels). With each sample's sums: (its bands, batch, channels).
  // wgrad: (parts, *K, channels).
  float* workspace;
};

// The general kernels work on strips, which strips.cuh describes.
constexpr int kStrip = 8;
constexpr int kAnyStride = 0;  // As a template argument: known only at run time, and so one tap at a time.

struct Strips {
  Divisor height, phases, per_phase, depth;
  int spacing;  // From one of a strip's outputs to the next.
  uint32_t count;
};

// One axis of fprop or dgrad, from an output to its inputs and taps.
struct GatherAxis {
  int inputs, outputs, kernel, dilation;
  int input_step, tap_step;
  int scale, offset;  // Without `phased`, the first input of output o is o * scale + offset.
  bool phased;        // A strided dgrad: an output meets only every `period`-th tap.
  Divisor stride, period, spacing;
  int lift;  // Keeps what `stride` divides from being negative.
};

struct StripsDataParams {
  DepthwiseArgs args;
  GatherAxis depth, height, width;
  Strips strips;
};

struct StripsFilterParams {
  DepthwiseArgs args;
  Strips strips;
  int parts;
  int groups_per_row, groups;  // Of a thread's taps.
  int rows;                    // How many adjacent rows one of `strips` stands for.
};

// Small square windows slide, as sliding.cuh describes. A thread has a pair of channels.
constexpr int kPair = 2;

constexpr int ResidentWindows(int taps) { return taps == 3 ? 2 : 1; }

// One axis, from what is read to what is written.
struct Track {
  int inputs, outputs, units;
  int first_input, first_output;  // Of unit 0.
};

struct Slide {
  DepthwiseArgs args;
  bool transposed;
  Track height, width;
  int band_rows;  // The rows of y that a window goes down.
  Divisor across, down;
  uint32_t bands;
};

// What fprop measures of its rounded result.
enum Measure { kNothing, kMoments, kSumsOfSamples };

// A 1x1 layer before the convolution, whose result is never stored. widening.cuh describes it.
struct WideningParams {
  Slide slide;
  int channels_in;
  const void* x;
  const void* w;       // (channels_in, channels)
  const float* scale;  // Optional, as is the bias.
  const float* bias;
  float alpha;
  Divisor blocks_of_channels, blocks_of_bands;
};

// A warp has so many channels of so many bands, and a product takes so many bytes of a pixel of x.
constexpr int kWarpChannels = 16, kWarpBands = 4, kProductBytes = 32;
constexpr int kWideningStages = 3;

// Of a pixel of x in shared memory. The padding spreads the pixels over the banks.
constexpr int WideningPixelBytes(int products) { return products * kProductBytes + 16; }

// A batch norm after the convolution, whose activation has the alpha of the DepthwiseArgs.
struct NormBehind {
  const void* y;         // The convolution's result.
  const float* vectors;  // As in NormArgs.
  const float* correction;
  const float* gate;  // May be null.
  const void* x;
  // With a prologue, (kNormSums, blocks, channels): the sums of dx, and of dx * (x - center).
  float* parts_of_sums;
};

// dgrad and wgrad from the gradient of the norm's result. The slide is dgrad's, with wgrad's workspace. With
// a prologue, dx is the gradient before its activation.
struct SlidingBackwardParams {
  Slide slide;
  NormBehind norm;
};

}  // namespace jcc
