// Convolutions on tensor cores that fetch a window of the image once, for all its taps. cuDNN fetches it
// again for each tap, so with few channels it waits for the L2 cache.
#pragma once

#include "kernels/common/weights.h"
#include "kernels/halo/schedules.h"

namespace jcc {

// A warp's share of a product's weights has so many channels and terms.
constexpr int kSquareSide = 16;

// Below these, a pixel's sums may have lost digits to float16's range. Each holds for a square's channels.
struct Floors {
  float with_faint_inputs, with_faint_weights;
};

// The kernel in 16 bits, in the order in which a block multiplies. Channels are padded to whole slices.
struct PreparedWeights {
  void* squares;   // (channels / 16, sides, lanes of a warp), each piece as a product's left side takes it.
  float* factors;  // For float32, what takes each channel's sums back to their true size.
  Floors* floors;  // (channels / 16, shares). Those of the shares add up.
  int shares;      // Of the sides, among the blocks that prepare them.
};

// fprop or dgrad. Only the first three arrays are required.
struct HaloDataArgs {
  const void* in;
  Weights kernel;
  void* out;
  PrologueArgs prologue;  // fprop applies it to `in`, and dgrad goes back through it.
  const void* source;     // For dgrad, what the prologue was applied to.
  const float* scale;
  const float* shift;
  const void* residual;
  float alpha;
  const float* operands;  // The activation's: (operands, channels), or (operands, batch, channels).
  void* workspace;        // (fields, parts, channels), or (fields, parts, batch, channels).
  void* unnormed;         // Before a norm over channels, whose vectors are the `operands`.
  PreparedWeights prepared;
};

struct PrepareWeightsParams {
  static constexpr int kThreads = 1024, kWarps = kThreads / 32;

  Weights kernel;
  float* largest;  // For float32 in several shares: (channels / 16, shares, 16).
  PreparedWeights prepared;
  PatchSchedule schedule;
};

// A sheet is 8 runs of adjacent pixels. They follow each other down the result, or else along a line.
struct Runs {
  static constexpr int kPixels = 8;
  int rows, columns;  // From one to the next, in a patch.
  int step;           // Either of the two, in the result.
  int64_t elements;
};

struct DataParams {
  TensorMap windows;
  HaloDataArgs args;
  // The compiler would work these out again for each step.
  WindowIndexing indexing;
  TileLayout left;
  int sheet_pieces;
  Runs runs;
  DataSchedule schedule;
};
static_assert(sizeof(DataParams) <= 4096, "Older drivers take no more.");

// Of some float32 values, as the bits of their absolute values.
struct Magnitudes {
  uint32_t largest_bits = 0;
  uint32_t below_smallest = ~0u;  // One less, so that zeros do not count.
};

struct FilterParams {
  TensorMap x_windows, dy_windows;
  const void* x;
  const void* dy;
  PrologueArgs prologue;  // Applied to x.
  bool sums_dy;           // For a bias's gradient.
  float* workspace;       // The schedule's PartBytes for each of its blocks.
  Magnitudes* seen;       // For float32: (jobs, blocks, the channels of x's window and then of dy's).
  WindowIndexing x_indexing, dy_indexing;
  FilterSchedule schedule;
};

struct MendFilterParams {
  static constexpr int kThreads = 9 * 32;  // A warp for each tap of a 3x3 kernel, and two blocks on an SM.

  const float* x;
  const float* dy;
  float* dw;
  float* parts;        // Room for a dw from each share of the pixels.
  uint32_t* arrivals;  // (squares, taps), all zero: how many shares are done.
  PrologueArgs prologue;
  const Magnitudes* seen;
  Boxes pixels;  // Of dy.
  FilterSchedule schedule;
};

struct MergeFilterArgs {
  // A thread has adjacent sums, and a block's rows of threads share the parts.
  static constexpr int kAtOnce = 4;
  static constexpr int kInFlight = 9;  // With 16 rows, one turn takes a part from each SM of an H100.

  const float* workspace;
  int parts;
  int64_t part_size, weights;
  void* dw;
  float* dy_sums;      // Optional.
  uint32_t* counters;  // To be set to zero for the next kernel.
  int counter_count;
};

}  // namespace jcc
