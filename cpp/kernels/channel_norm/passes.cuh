// Both passes of a norm over channels. Each reads and writes its images once.
//
// `Formula` is the model's own arithmetic, as _passes/scalar/pixel_program.py writes it, and F is the
// activation after it. X is the type of x and dx, and Y that of y and dy.
#pragma once

#include "kernels/channel_norm/pixels.cuh"
#include "kernels/common/activation.cuh"
#include "kernels/common/reduce.cuh"

namespace jcc {

template <typename X, typename Y, int V, int kLanes, typename Formula, typename F>
__global__ void __launch_bounds__(kBlockThreads, kChannelNormForwardBlocks)
    ChannelNormKernel(const __grid_constant__ ChannelNormArgs args) {
  using A = Accumulator<X>;
  Pixels<V, kLanes> pixels(args);
  const F activation = MakeActivation<F>(args.alpha);
  A vectors[Formula::kVectors + 1][V];  // An array cannot be empty.
  pixels.template LoadVectors<Formula::kVectors>(vectors);
  auto load = [&](int ahead) { return pixels.template Load<X>(args.x, ahead); };
  pixels.template ForEach<3>(load, [&](const Pack<X, V>& x) {
    A y[V];
    Formula::Value(pixels, activation, x, vectors, y);
    pixels.template Store<Y>(y);
  });
}

template <typename X, typename Y, int V>
struct BackwardOperands {
  Pack<X, V> x, skip;
  Pack<Y, V> dy;
};

// Writes this block's part of the vectors' gradients. Every thread must call it.
template <typename A, int N, int V, int kLanes>
__device__ void WriteVectorParts(const Pixels<V, kLanes>& pixels, const A (*gradients)[V], void* workspace) {
  Sums<A, N> sums[V];
#pragma unroll
  for (int i = 0; i < N * V; ++i) sums[i % V].fields[i / V] = gradients[i / V][i % V];
  MergeRows<kBlockThreads>(sums);
  if (threadIdx.y > 0 || !pixels.HasChannels()) return;
#pragma unroll
  for (int i = 0; i < N * V; ++i) {
    const int64_t part = i / V * gridDim.y + blockIdx.y;
    static_cast<A*>(workspace)[part * pixels.Columns() + pixels.Column() + i % V] = sums[i % V].fields[i / V];
  }
}

template <typename X, typename Y, int V, int kLanes, typename Formula, typename F, bool kAddsSkip>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    ChannelNormBackwardKernel(const __grid_constant__ ChannelNormArgs args) {
  using A = Accumulator<X>;
  constexpr int kVectors = Formula::kVectors;
  Pixels<V, kLanes> pixels(args);
  const F activation = MakeActivation<F>(args.alpha);
  A vectors[kVectors + 1][V], dvectors[kVectors + 1][V] = {};
  pixels.template LoadVectors<kVectors>(vectors);
  auto load = [&](int ahead) {
    return BackwardOperands<X, Y, V>{pixels.template Load<X>(args.x, ahead),
                                     kAddsSkip ? pixels.template Load<X>(args.skip, ahead) : Pack<X, V>{},
                                     pixels.template Load<Y>(args.dy, ahead)};
  };
  pixels.template ForEach<2>(load, [&](const BackwardOperands<X, Y, V>& loaded) {
    A dx[V];
    Formula::Gradients(pixels, activation, loaded.x, vectors, loaded.dy, dx, dvectors);
    if constexpr (kAddsSkip) {
#pragma unroll
      for (int v = 0; v < V; ++v) dx[v] += loaded.skip[v];
    }
    pixels.template Store<X>(dx);
  });
  if constexpr (kVectors > 0) WriteVectorParts<A, kVectors>(pixels, dvectors, args.workspace);
}

}  // namespace jcc
