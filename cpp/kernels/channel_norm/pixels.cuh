// How threads share the pixels of a norm over channels.
//
// A row of a block takes one pixel at a time, and each of its kLanes threads keeps the same V channels.
#pragma once

#include "kernels/channel_norm/args.h"
#include "kernels/common/pack.cuh"

namespace jcc {

template <int V, int kLanes>
class Pixels {
 public:
  __device__ explicit Pixels(const ChannelNormArgs& args)
      : args_(args), has_channels_(threadIdx.x * V < args.channels) {}

  __device__ bool HasChannels() const { return has_channels_; }
  __device__ int Column() const { return blockIdx.x * args_.channels + threadIdx.x * V; }
  __device__ int Columns() const { return args_.groups * args_.channels; }

  // Whether the thread has anything to do in the present turn. If not, it still takes part in the sums.
  __device__ bool IsBusy() const { return Has(0); }

  template <int kVectors, typename A>
  __device__ void LoadVectors(A (*vectors)[V]) const {
    const A* first = static_cast<const A*>(args_.vectors) + Column();
#pragma unroll
    for (int i = 0; i < kVectors * V; ++i) {
      vectors[i / V][i % V] = has_channels_ ? first[int64_t{i / V} * Columns() + i % V] : A{0};
    }
  }

  // The thread's channels of its pixel so many turns ahead.
  template <typename T>
  __device__ Pack<T, V> Load(const void* image, int ahead) const {
    return Pack<T, V>::LoadOrZero(Has(ahead), static_cast<const T*>(image) + Offset(ahead));
  }

  template <typename T>
  __device__ void Store(const Accumulator<T> (&values)[V]) const {
    if (IsBusy()) Pack<T, V>::Round(values).Store(static_cast<T*>(args_.out) + Offset(0));
  }

  // Calls use(load(0)) in each turn, of which the last few may be idle. The loads of the next kAhead turns
  // are in flight meanwhile.
  template <int kAhead, typename Load, typename Use>
  __device__ __forceinline__ void ForEach(Load load, Use use) {
    decltype(load(0)) coming[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) coming[i] = load(i);
    while (first_ < args_.pixels) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const auto loaded = coming[i];
        coming[i] = load(kAhead);
        use(loaded);
        first_ += Step();
      }
    }
  }

  // Turns each thread's N sums into those of its pixel. Every thread of the block must call it.
  template <typename A, int N>
  __device__ __forceinline__ void Sum(A (&sums)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (!has_channels_) sums[n] = 0;
#pragma unroll
      for (int distance = Min(kLanes, kWarp) / 2; distance > 0; distance /= 2) {
        sums[n] += __shfl_xor_sync(~0u, sums[n], distance);
      }
    }
    if constexpr (kLanes > kWarp) SumOverWarps(sums);
  }

 private:
  static constexpr int kWarp = 32, kRows = kBlockThreads / kLanes;

  __device__ int Step() const { return gridDim.y * kRows; }
  __device__ int64_t Pixel(int ahead) const { return first_ + ahead * Step() + threadIdx.y; }
  __device__ bool Has(int ahead) const { return has_channels_ && Pixel(ahead) < args_.pixels; }
  __device__ int64_t Offset(int ahead) const { return Pixel(ahead) * Columns() + Column(); }

  // Two buffers take turns, so that one barrier is enough.
  template <typename A, int N>
  __device__ __forceinline__ void SumOverWarps(A (&sums)[N]) {
    constexpr int kWarps = kLanes / kWarp;
    __shared__ A shared[2][kRows][kWarps][N];
    auto& of_warps = shared[buffer_ ^= 1][threadIdx.y];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp][n] = sums[n];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) {
      sums[n] = of_warps[0][n];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) sums[n] += of_warps[warp][n];
    }
  }

  const ChannelNormArgs& args_;
  const bool has_channels_;
  int64_t first_ = blockIdx.y * kRows;  // The block's first pixel in the present turn.
  int buffer_ = 0;
};

}  // namespace jcc
