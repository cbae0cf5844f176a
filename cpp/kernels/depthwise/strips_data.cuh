// Depthwise fprop and dgrad. Both gather: they differ only in which taps and inputs reach an output.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/depthwise/strips.cuh"

namespace jcc {

// Evenly spaced inputs, each with its tap.
struct Taps {
  int first_input, first_tap, count;
};

__device__ inline Taps TapsOf(const GatherAxis& axis, int output) {
  const int position = output * axis.scale + axis.offset;
  if (!axis.phased) return {position, axis.tap_step > 0 ? 0 : axis.kernel - 1, axis.kernel};
  for (int tap = 0; tap < min(axis.kernel, -axis.tap_step); ++tap) {
    uint32_t input = position - tap * axis.dilation;
    if (axis.stride.Take(input) != 0) continue;
    const int further = axis.period.Divide(axis.kernel - 1 - tap);
    return {static_cast<int>(input) - axis.lift - further * axis.input_step, tap - further * axis.tap_step,
            further + 1};
  }
  return {0, 0, 0};
}

// Without those that fall on padding.
__device__ inline Taps TapsInside(const GatherAxis& axis, int output) {
  const Taps taps = TapsOf(axis, output);
  const int skipped = axis.spacing.Divide(max(0, -taps.first_input) + axis.input_step - 1);
  const int reached = axis.spacing.Divide(max(0, axis.inputs - taps.first_input) + axis.input_step - 1);
  return {taps.first_input + skipped * axis.input_step, taps.first_tap + skipped * axis.tap_step,
          min(taps.count, reached) - skipped};
}

// Adds groups of K taps along the width, from every row of the kernel, while that many are left.
template <int S, int K, typename T, int V>
__device__ __forceinline__ void AddTaps(const StripsDataParams& p, const Strip& strip, int column,
                                        const Taps& depths, const Taps& heights, Taps& widths,
                                        float (&sums)[kStrip][V]) {
  const int pixel_bytes = p.args.channels * sizeof(T), tap_bytes = p.width.tap_step * pixel_bytes;
  const Image<const T> x{static_cast<const T*>(p.args.a), p.depth.inputs, p.height.inputs, p.width.inputs,
                         pixel_bytes};
  const int64_t row_bytes = int64_t{p.height.input_step} * x.width * pixel_bytes;
#pragma unroll 1
  for (; widths.count >= K; widths.count -= K) {
    Run<T, V, S, K> run(x, widths.first_input, p.width.input_step, p.width.scale);
#pragma unroll 1
    for (int i = 0; i < depths.count; ++i) {
      const int d = depths.first_input + i * p.depth.input_step;
      if (!Within(d, x.depth)) continue;
      const T* row = x.At(strip.sample, d, heights.first_input, widths.first_input, column);
      const int tap_row = (depths.first_tap + i * p.depth.tap_step) * p.height.kernel + heights.first_tap;
      int tap = tap_row * p.width.kernel + widths.first_tap;
#pragma unroll 1
      for (int j = 0; j < heights.count; ++j) {
        run.Load(row);
        const T* weights = Step(static_cast<const T*>(p.args.kernel.data) + column, tap, pixel_bytes);
        Pack<T, V> w[K];
#pragma unroll
        for (int k = 0; k < K; ++k) w[k] = Pack<T, V>::Load(Step(weights, k, tap_bytes));
        run.ForEachProduct(
            [&](int output, int k, int v, float value) { sums[output][v] += value * w[k][v]; });
        row = Advance(row, row_bytes);
        tap += p.height.tap_step * p.width.kernel;
      }
    }
    widths.first_input += K * p.width.input_step;
    widths.first_tap += K * p.width.tap_step;
  }
}

template <int S, typename T, int V>
__device__ __forceinline__ void Convolve(const StripsDataParams& p, const Strip& strip, int column,
                                         float (&sums)[kStrip][V]) {
  const Taps depths = TapsOf(p.depth, strip.depth), heights = TapsInside(p.height, strip.height);
  Taps widths = TapsOf(p.width, strip.first);
  if constexpr (S == 1) AddTaps<S, 7, T>(p, strip, column, depths, heights, widths, sums);
  if constexpr (S != kAnyStride) {
    AddTaps<S, 5, T>(p, strip, column, depths, heights, widths, sums);
    AddTaps<S, 3, T>(p, strip, column, depths, heights, widths, sums);
    AddTaps<S, 2, T>(p, strip, column, depths, heights, widths, sums);
  }
  AddTaps<S, 1, T>(p, strip, column, depths, heights, widths, sums);
}

template <typename T, int V, int S, typename F, bool kMeasures>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    StripsDataKernel(const __grid_constant__ StripsDataParams p) {
  const DepthwiseArgs& args = p.args;
  const int column = FirstColumn<V>();
  const uint32_t count = column < args.channels ? p.strips.count : 0;
  RunningMoments<T, V> running;
  for (uint32_t index = blockIdx.y * blockDim.y + threadIdx.y; index < count;
       index += gridDim.y * blockDim.y) {
    const Strip strip = StripAt(p.strips, index);
    float sums[kStrip][V] = {};
    Convolve<S, T>(p, strip, column, sums);

    const int pixel_bytes = args.channels * sizeof(T);
    const Image<T> out{static_cast<T*>(args.out), p.depth.outputs, p.height.outputs, p.width.outputs,
                       pixel_bytes};
    auto update = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
#pragma unroll
        for (int v = 0; v < V; ++v) sums[i][v] = change(sums[i][v], i, v);
      }
    };
    if (args.scale) update([&](float sum, int, int v) { return sum * args.scale[column + v]; });
    if (args.bias) update([&](float sum, int, int v) { return sum + args.bias[column + v]; });
    if (args.residual) {
      const Image<const T> image{static_cast<const T*>(args.residual), out.depth, out.height, out.width,
                                 pixel_bytes};
      Run<T, V, 1, 1> residual(image, strip.first, p.strips.spacing, 1);
      residual.Load(image.At(strip.sample, strip.depth, strip.height, strip.first, column));
      update([&](float sum, int i, int v) { return sum + residual.inputs[i][v]; });
    }
    update([&](float sum, int, int) { return MakeActivation<F>(args.alpha).Value(sum); });
    T* first = out.At(strip.sample, strip.depth, strip.height, strip.first, column);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (strip.first + i * p.strips.spacing >= out.width) break;
      const auto rounded = Pack<T, V>::Round(sums[i]);
      rounded.Store(Step(first, i, p.strips.spacing * pixel_bytes));
      if (kMeasures) running.Add(rounded);
    }
  }
  if (kMeasures) running.Write(args.channels, args.workspace);
}

}  // namespace jcc
