// Depthwise wgrad. A thread owns up to K taps of one kernel row, and sums them over its part of the strips.
#pragma once

#include "kernels/depthwise/strips.cuh"

namespace jcc {

template <typename T, int V, int S, int K>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    StripsFilterKernel(const __grid_constant__ StripsFilterParams p) {
  const DepthwiseArgs& args = p.args;
  const WindowAxis &depth = args.axes[0], &height = args.axes[1], &width = args.axes[2];
  const int column = FirstColumn<V>(), channels = args.channels;
  const int worker = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.y + threadIdx.y;
  const int part = worker / p.groups, tap_row = worker % p.groups / p.groups_per_row;
  const int first_tap = worker % p.groups_per_row * K;
  if (column >= channels || part >= p.parts) return;
  const int depth_offset = tap_row / height.kernel * depth.dilation - depth.before;
  const int height_offset = tap_row % height.kernel * height.dilation - height.before;
  const int width_offset = first_tap * width.dilation - width.before;

  const int pixel_bytes = channels * sizeof(T);
  const Image<const T> x{static_cast<const T*>(args.a), depth.input, height.input, width.input, pixel_bytes};
  const Image<const T> dy{static_cast<const T*>(args.dy), depth.output, height.output, width.output,
                          pixel_bytes};
  const int64_t x_row_bytes = int64_t{height.stride} * x.width * pixel_bytes;
  const int64_t dy_row_bytes = int64_t{dy.width} * pixel_bytes;

  float sums[K][V] = {};
#pragma unroll 1
  for (uint32_t index = part; index < p.strips.count; index += p.parts) {
    const Strip strip = StripAt(p.strips, index);
    const int d = strip.depth * depth.stride + depth_offset, w = strip.first * width.stride + width_offset;
    if (!Within(d, x.depth)) continue;
    const int first_row = strip.height * p.rows;
    int h = first_row * height.stride + height_offset;
    Run<T, V, S, K> inputs(x, w, width.dilation, width.stride);
    Run<T, V, 1, 1> gradients(dy, strip.first, width.dilation, 1);
    const T* x_row = x.At(strip.sample, d, h, w, column);
    const T* dy_row = dy.At(strip.sample, strip.depth, first_row, strip.first, column);
#pragma unroll 1
    for (int left = min(p.rows, dy.height - first_row); left > 0; --left) {
      if (Within(h, x.height)) {
        inputs.Load(x_row);
        gradients.Load(dy_row);
        inputs.ForEachProduct([&](int output, int tap, int v, float value) {
          sums[tap][v] += value * gradients.inputs[output][v];
        });
      }
      h += height.stride;
      x_row = Advance(x_row, x_row_bytes);
      dy_row = Advance(dy_row, dy_row_bytes);
    }
  }

  const int64_t row = int64_t{part} * depth.kernel * height.kernel + tap_row;
  float* target = args.workspace + (row * width.kernel + first_tap) * channels + column;
#pragma unroll
  for (int tap = 0; tap < K; ++tap) {
    if (first_tap + tap < width.kernel) Pack<float, V>::Round(sums[tap]).Store(target + tap * channels);
  }
}

}  // namespace jcc
