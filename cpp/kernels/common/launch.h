// What callers of the kernels share. Nothing under kernels/ knows JAX or XLA.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>

namespace jcc {

enum class DType { kF16, kBF16, kF32, kF64, kBool, kU8, kU32 };

constexpr int ItemSize(DType type) {
  constexpr int kBytes[] = {2, 2, 4, 8, 1, 1, 4};
  return kBytes[static_cast<int>(type)];
}

constexpr DType AccumulatorType(DType type) { return type == DType::kF64 ? DType::kF64 : DType::kF32; }

enum class ActivationKind {
  kIdentity,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kElu,
  kSilu,
  kGelu,
  kHardSwish,
  kSigmoid,
  kTanh,
  kGeluExact
};

// In the order of the kinds.
constexpr const char* kActivationNames[] = {"identity", "relu", "relu6",     "leaky_relu",
                                            "elu",      "silu", "gelu",      "hard_swish",
                                            "sigmoid",  "tanh", "gelu_exact"};

struct Activation {
  ActivationKind kind;
  double alpha;
};

// The activations that kernels apply as they load, or inside a long epilogue. Each one more lengthens the
// build.
constexpr bool IsCommon(ActivationKind kind) {
  return kind <= ActivationKind::kLeakyRelu || kind == ActivationKind::kSilu;
}

// The rows of a norm's `vectors`.
enum VectorRow { kCenter, kGain, kShift, kVectorRows };

// The layers before a convolution, as `activation((x - center) * gain + shift)`.
struct Prologue {
  const float* vectors;  // (kVectorRows, channels), with the batch between the two if `per_sample`. Optional.
  bool per_sample;
  Activation activation;

  constexpr bool Acts() const { return vectors || activation.kind != ActivationKind::kIdentity; }
};

// One spatial dimension of a convolution or a pool. Kernels take three, of which the unused have size 1.
struct WindowAxis {
  int input, output, kernel, stride, before, dilation;
};

constexpr int kBlockThreads = 256;
constexpr int kResidentBlocks = 2;   // On each core, unless a kernel's launch bounds say otherwise.
constexpr int kMostBlocks = 65535;   // Along a grid's second or third dimension.
constexpr int kStreamingWaves = 32;  // Without a reduction, many short blocks balance the cores best.

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How threads cover a matrix whose columns are channels. A block is `lanes` threads wide, each with `width`
// adjacent columns; its other threads, and `blocks` blocks, share the rows.
struct Tiling {
  int width;
  int lanes;
  int blocks;

  // Wide accesses if the columns allow them, and whole sectors with the fewest idle threads.
  static Tiling Across(int64_t columns, int itemsize, int access_bytes, int most_lanes) {
    constexpr int kSectorBytes = 32;
    const int wide = access_bytes / itemsize, width = columns % wide ? 1 : wide;
    const int64_t vectors = columns / width;
    if (vectors <= most_lanes) return {width, static_cast<int>(vectors), 1};
    auto busy = [&](int lanes) { return 1.0 * vectors / CeilDiv(vectors, lanes) * (kBlockThreads / lanes); };
    int best = most_lanes;
    for (int lanes = most_lanes - 1; lanes > most_lanes / 3; --lanes) {
      if (lanes * width * itemsize % kSectorBytes == 0 && busy(lanes) > busy(best)) best = lanes;
    }
    return {width, best, 1};
  }

  int BlockRows() const { return kBlockThreads / lanes; }
  int64_t BlocksAcross(int64_t columns) const { return CeilDiv(columns / width, lanes); }

  // The blocks along the rows that make about `total` in all.
  int BlocksDown(int64_t columns, int64_t total) const {
    return std::clamp<int64_t>(total / BlocksAcross(columns), 1, kMostBlocks);
  }

  dim3 Block() const { return dim3(lanes, BlockRows()); }
  dim3 Grid(int64_t columns, int samples = 1) const { return dim3(BlocksAcross(columns), blocks, samples); }
};

}  // namespace jcc
