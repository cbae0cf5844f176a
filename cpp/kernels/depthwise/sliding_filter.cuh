// wgrad of the sliding window. Where fprop holds the kernel and open rows of y, it holds their gradients.
#pragma once

#include "kernels/depthwise/sliding.cuh"

namespace jcc {

template <typename T, typename W>
__global__ void __launch_bounds__(kBlockThreads, W::kResidentBlocks)
    SlidingFilterKernel(const __grid_constant__ Slide p) {
  const int channel = FirstColumn<kPair>();
  const uint32_t bands = channel < p.args.channels ? p.bands : 0;
  float sums[W::kTaps * W::kTaps][kPair] = {};
#pragma unroll 1
  for (uint32_t index = blockIdx.y * blockDim.y + threadIdx.y; index < bands;
       index += gridDim.y * blockDim.y) {
    const Band band = BandAt<W>(p, index);
    auto x = InputsOf<W>(p, static_cast<const T*>(p.args.a), band, channel);
    auto dy = OutputsOf<W>(p, static_cast<const T*>(p.args.dy), band, channel);
    float open[W::kOpenRows][W::kOutputs][kPair] = {};
    LoadedRows<T, W::kIn, W::kInputs> next_x(x);
    LoadedRows<T, 1, W::kOutputs> next_dy(dy);
#pragma unroll 1
    for (int unit = band.top - (W::kReach - 1); unit < band.bottom; ++unit) {
#pragma unroll
      for (int row = 0; row < W::kOpenRows; ++row) {
#pragma unroll
        for (int i = 0; i < W::kOutputs * kPair; ++i) {
          const int output = i / kPair, v = i % kPair;
          open[row][output][v] =
              row + 1 < W::kOpenRows ? open[row + 1][output][v] : next_dy.values[0][output][v];
        }
      }
      const auto rows = next_x;
      next_x = decltype(next_x)(x);
      next_dy = decltype(next_dy)(dy);
      if (!rows.any) continue;
      W::ForEachProduct(rows.values, [&](int row, int output, int tap, int v, float value) {
        sums[tap][v] += value * open[row][output][v];
      });
    }
  }
  WriteTaps<W::kTaps>(p.args, sums);
}

}  // namespace jcc
