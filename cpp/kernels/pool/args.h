// Pooling, channels last, without dilation. _passes/pool.py defines what each kernel computes.
#pragma once

#include "kernels/common/indexing.h"
#include "kernels/norm/args.h"

namespace jcc {

constexpr int kMostMaxPoolTaps = 256;  // A winner takes one byte.
constexpr int kMostSharedTaps = 8;     // Where ties share, each tap takes a bit of that byte.

struct PoolArgs {
  int batch, channels;
  WindowAxis axes[3];

  const void* in;  // x, or dy in a backward pass.
  void* out;
  uint8_t* winners;  // Of y's shape. The forward pass writes them.

  // Of a norm that max pooling applies to x. They are as in NormArgs.
  const void* vectors;
  bool per_sample;
  double alpha;

  const void* bias;  // Added to each largest value, where no norm comes before.

  // Of sum pooling.
  double scale;
  bool divides_by_count;
};

// A thread makes one pixel of the result at a time.
struct PoolPixels {
  PoolArgs args;
  Divisor sizes[3], strides[3];  // The sizes are the result's.
  uint32_t count;
};

// The usual pool halves planes with windows of up to 3 by 3. Each square of 2 by 2 pixels of the padded x
// then lies in the same four windows, which one thread reads once.
struct Squares {
  PoolArgs args;
  Divisor down, across;
  uint32_t count;
};

constexpr int kBoxRows = 4;

struct BoxSumArgs {
  int channels;
  WindowAxis axes[3];
  Divisor across, down, deep;  // The result's columns, its bands of kBoxRows, and its planes.
  uint32_t bands;              // For each block of the grid's third dimension.
  const void* in;
  const void* bias;  // Optional, in the accumulator's type.
  void* out;
  void* remainder;   // Optional.
  NormArgs moments;  // Their layout and arrays, if the kernel measures.
};

}  // namespace jcc
