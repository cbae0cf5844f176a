// A sum pool without a stride, from one type to another. A thread goes down a few rows, and reads each once.
#pragma once

#include "kernels/norm/rows.cuh"
#include "kernels/pool/args.h"

namespace jcc {

// Calls `see` with each pack that it stores.
template <typename Stored, typename Result, int V, int kDeep, int kHigh, int kWide, typename See>
__device__ __forceinline__ void SumBoxes(const BoxSumArgs& p, See see) {
  using A = Accumulator<Result>;
  const WindowAxis &depth = p.axes[0], &height = p.axes[1], &width = p.axes[2];
  const int channel = FirstColumn<V>();
  if (channel >= p.channels) return;
  A bias[V];
#pragma unroll
  for (int v = 0; v < V; ++v) bias[v] = p.bias ? static_cast<const A*>(p.bias)[channel + v] : 0;

#pragma unroll 1
  for (uint32_t band = blockIdx.y * blockDim.y + threadIdx.y; band < p.bands;
       band += gridDim.y * blockDim.y) {
    uint32_t sample = blockIdx.z * p.bands + band;
    const int column = p.across.Take(sample), top = p.down.Take(sample) * kBoxRows,
              plane = p.deep.Take(sample);
    // All loads come before the first store, which the compiler would not move them past.
    Pack<Stored, V> loaded[kBoxRows + kHigh - 1][kDeep * kWide];
#pragma unroll
    for (int i = 0; i < (kBoxRows + kHigh - 1) * kDeep * kWide; ++i) {
      const int row = i / (kDeep * kWide), tap = i % (kDeep * kWide);
      const int d = plane + tap / kWide - depth.before, h = top + row - height.before,
                w = column + tap % kWide - width.before;
      const int64_t pixel = ((int64_t{sample} * depth.input + d) * height.input + h) * width.input + w;
      loaded[row][tap] = Pack<Stored, V>::LoadOrZero(
          Within(d, depth.input) & Within(h, height.input) & Within(w, width.input),
          static_cast<const Stored*>(p.in) + pixel * p.channels + channel);
    }
#pragma unroll
    for (int row = 0; row < kBoxRows; ++row) {
      if (top + row >= height.output) break;
      A sums[V] = {};
#pragma unroll
      for (int i = 0; i < kHigh * kDeep * kWide * V; ++i) {
        sums[i % V] += loaded[row + i / V / (kDeep * kWide)][i / V % (kDeep * kWide)][i % V];
      }
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] += bias[v];
      const int64_t pixel =
          ((int64_t{sample} * depth.output + plane) * height.output + top + row) * width.output + column;
      const auto rounded = Pack<Result, V>::Round(sums);
      rounded.Store(static_cast<Result*>(p.out) + pixel * p.channels + channel);
      see(rounded);
      if (!p.remainder) continue;
      rounded.Map([&](A y, int v) { return isfinite(y) ? sums[v] - y : 0; })
          .Store(static_cast<Result*>(p.remainder) + pixel * p.channels + channel);
    }
  }
}

template <typename Stored, typename Result, int V, int kDeep, int kHigh, int kWide>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    BoxSumKernel(const __grid_constant__ BoxSumArgs p) {
  SumBoxes<Stored, Result, V, kDeep, kHigh, kWide>(p, [](const Pack<Result, V>&) {});
}

template <typename Stored, typename Result, int V, int kDeep, int kHigh, int kWide>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    MeasuredBoxSumKernel(const __grid_constant__ BoxSumArgs p) {
  RunningMoments<Result, V> running;
  SumBoxes<Stored, Result, V, kDeep, kHigh, kWide>(p, [&](const Pack<Result, V>& y) { running.Add(y); });
  Moments<Accumulator<Result>> moments[V];
  running.Finish(moments);
  WriteChannelParts(p.moments, moments);
}

}  // namespace jcc
