// What callers of the kernels share. Nothing in this folder knows JAX or XLA.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jcc {

enum class DType { kF16, kBF16, kF32, kF64 };

// In the order of NAMES in _core/activations.py.
enum class ActivationKind { kIdentity, kRelu, kRelu6, kLeakyRelu, kElu, kSilu, kGelu };

struct Activation {
  ActivationKind kind;
  double alpha;
};

constexpr int kBlockThreads = 256;

// How threads cover a matrix whose columns are channels. A block is `lanes` threads wide, each with `width`
// adjacent columns; its other threads, and `blocks` blocks, share the rows.
struct Tiling {
  int width;
  int lanes;
  int blocks;

  dim3 Block() const { return dim3(lanes, kBlockThreads / lanes); }
  dim3 Grid(int64_t columns) const { return dim3((columns / width + lanes - 1) / lanes, blocks); }
};

}  // namespace jcc
