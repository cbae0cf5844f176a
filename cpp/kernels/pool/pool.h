// Pooling, channels last, without dilation. _passes/pool.py defines what each kernel computes.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

constexpr int kPoolAccessBytes = 16;
constexpr int kMostMaxPoolTaps = 256;  // A winner takes one byte.

struct PoolArgs {
  DType type;
  Tiling tiling;
  int batch, channels;
  WindowAxis axes[3];

  const void* in;  // x, or dy in a backward pass.
  void* out;
  uint8_t* winners;  // Of y's shape. The forward pass writes them.

  // A norm that max pooling applies to x, unless `vectors` is null. They are as in NormArgs.
  const void* vectors;
  bool per_sample;
  Activation activation;

  // Of sum pooling.
  double scale;
  bool divides_by_count;
};

// Sets the tiling. A thread makes one pixel of the result at a time.
inline void DividePool(PoolArgs& args, int64_t result_pixels, int cores) {
  constexpr int kMostLanes = 32;
  Tiling& tiling = args.tiling =
      Tiling::Across(args.channels, ItemSize(args.type), kPoolAccessBytes, kMostLanes);
  tiling.blocks =
      std::min<int64_t>(CeilDiv(result_pixels, tiling.BlockRows()),
                        tiling.BlocksDown(args.channels, cores * kResidentBlocks * kStreamingWaves));
}

cudaError_t MaxPool(cudaStream_t stream, const PoolArgs& args);
cudaError_t MaxPoolBackward(cudaStream_t stream, const PoolArgs& args);
cudaError_t SumPool(cudaStream_t stream, const PoolArgs& args);
cudaError_t SumPoolBackward(cudaStream_t stream, const PoolArgs& args);

}  // namespace jcc
