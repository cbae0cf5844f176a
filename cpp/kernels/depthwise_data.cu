// Depthwise fprop and dgrad. Both gather: they differ only in which taps and inputs reach an output.
#include <numeric>

#include "kernels/activation.cuh"
#include "kernels/depthwise.cuh"

namespace jcc {
namespace {

// Evenly spaced inputs, each with its tap.
struct Taps {
  int first_input, first_tap, count;
};

struct Gather {
  int inputs, outputs, kernel, dilation;
  int input_step, tap_step;
  int scale, offset;  // Without `phased`, the first input of output o is o * scale + offset.
  bool phased;        // A strided dgrad: an output meets only every `period`-th tap.
  Divisor stride, period;
  int lift;  // Keeps what `stride` divides from being negative.

  Gather(const DepthwiseAxis& axis, bool transposed)
      : inputs(transposed ? axis.output : axis.input),
        outputs(transposed ? axis.input : axis.output),
        kernel(axis.kernel),
        dilation(axis.dilation),
        input_step(axis.dilation),
        tap_step(1),
        scale(axis.stride),
        offset(-axis.before),
        phased(transposed && axis.stride > 1),
        stride(axis.stride),
        period(axis.stride / std::gcd(axis.stride, axis.dilation)),
        lift((axis.kernel * axis.dilation + std::abs(axis.before)) / axis.stride + 1) {
    if (!transposed) return;
    input_step = axis.dilation * period.value / axis.stride;
    tap_step = -static_cast<int>(period.value);
    scale = 1;
    offset = axis.before + (phased ? lift * axis.stride : -(kernel - 1) * dilation);
  }

  // How far apart outputs are that meet the same taps and overlapping inputs.
  int OutputSpacing() const { return phased ? input_step * stride.value : dilation; }

  __device__ Taps Of(int output) const {
    const int position = output * scale + offset;
    if (!phased) return {position, tap_step > 0 ? 0 : kernel - 1, kernel};
    for (int tap = 0; tap < min(kernel, -tap_step); ++tap) {
      uint32_t input = position - tap * dilation;
      if (stride.Take(input) != 0) continue;
      const int further = period.Divide(kernel - 1 - tap);
      return {static_cast<int>(input) - lift - further * input_step, tap - further * tap_step, further + 1};
    }
    return {0, 0, 0};
  }
};

struct Problem {
  DepthwiseArgs args;
  Gather depth, height, width;
  Strips strips;
};

// Adds groups of K taps of one kernel row while that many are left.
template <int S, int K, typename T, int V>
__device__ __forceinline__ void AddTaps(const Problem& p, const T* row, const T* weights, Taps& taps,
                                        float (&sums)[kStrip][V]) {
  const Gather& axis = p.width;
  const int channels = p.args.channels;
#pragma unroll 1
  for (; taps.count >= K; taps.count -= K) {
    const Run<T, V, S, K> run(row, axis.inputs, channels, taps.first_input, axis.input_step, axis.scale);
    Pack<T, V> w[K];
#pragma unroll
    for (int j = 0; j < K; ++j)
      w[j] = Pack<T, V>::Load(weights + (taps.first_tap + j * axis.tap_step) * channels);
    run.ForEachProduct(
        [&](int output, int tap, int v, float value) { sums[output][v] += value * w[tap][v]; });
    taps.first_input += K * axis.input_step;
    taps.first_tap += K * axis.tap_step;
  }
}

template <int S, typename T, int V>
__device__ __forceinline__ void Convolve(const Problem& p, const Strip& strip, int column,
                                         float (&sums)[kStrip][V]) {
  const int channels = p.args.channels;
  const Taps depths = p.depth.Of(strip.depth), heights = p.height.Of(strip.height);
  const Taps widths = p.width.Of(strip.first);
#pragma unroll 1
  for (int i = 0; i < depths.count; ++i) {
    const int d = depths.first_input + i * p.depth.input_step;
    if (!Within(d, p.depth.inputs)) continue;
    const int64_t plane = (int64_t{strip.sample} * p.depth.inputs + d) * p.height.inputs;
    const int tap_plane = (depths.first_tap + i * p.depth.tap_step) * p.height.kernel + heights.first_tap;
#pragma unroll 1
    for (int j = 0; j < heights.count; ++j) {
      const int h = heights.first_input + j * p.height.input_step;
      if (!Within(h, p.height.inputs)) continue;
      const T* row = static_cast<const T*>(p.args.a) + (plane + h) * p.width.inputs * channels + column;
      const int tap_row = (tap_plane + j * p.height.tap_step) * p.width.kernel;
      const T* weights = static_cast<const T*>(p.args.b) + tap_row * channels + column;
      Taps left = widths;
      if constexpr (S == 1) AddTaps<S, 7>(p, row, weights, left, sums);
      if constexpr (S != kAnyStride) {
        AddTaps<S, 5>(p, row, weights, left, sums);
        AddTaps<S, 3>(p, row, weights, left, sums);
        AddTaps<S, 2>(p, row, weights, left, sums);
      }
      AddTaps<S, 1>(p, row, weights, left, sums);
    }
  }
}

template <typename T, int V, int S>
__global__ void __launch_bounds__(kBlockThreads, 2) DepthwiseDataKernel(const __grid_constant__ Problem p) {
  const DepthwiseArgs& args = p.args;
  const int column = FirstColumn<V>();
  const uint32_t count = column < args.channels ? p.strips.count : 0;
  RunningMoments<T, V> running;
  for (uint32_t index = blockIdx.y * blockDim.y + threadIdx.y; index < count;
       index += gridDim.y * blockDim.y) {
    const Strip strip = p.strips[index];
    float sums[kStrip][V] = {};
    Convolve<S, T>(p, strip, column, sums);

    const int64_t first = p.strips.FirstPixel(strip) * args.channels + column;
    const int64_t step = int64_t{p.strips.spacing} * args.channels;
    auto has = [&](int i) { return strip.first + i * p.strips.spacing < p.strips.width; };
    auto update = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
#pragma unroll
        for (int v = 0; v < V; ++v) sums[i][v] = change(sums[i][v], i, v);
      }
    };
    if (args.bias) update([&](float sum, int, int v) { return sum + args.bias[column + v]; });
    if (args.residual) {
      Pack<T, V> residual[kStrip];
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        residual[i] = Pack<T, V>::LoadOrZero(has(i), static_cast<const T*>(args.residual) + first + i * step);
      }
      update([&](float sum, int i, int v) { return sum + residual[i][v]; });
    }
    if (args.activation.kind != ActivationKind::kIdentity) {
      WithActivation(args.activation.kind, static_cast<float>(args.activation.alpha), [&](auto activation) {
        update([&](float sum, int, int) { return activation.Value(sum); });
      });
    }
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (!has(i)) break;
      const auto rounded = Pack<T, V>::Round(sums[i]);
      rounded.Store(static_cast<T*>(args.out) + first + i * step);
      if (args.moments) running.Add(rounded);
    }
  }
  if (args.moments) running.Write(args.channels, args.workspace);
}

cudaError_t Launch(cudaStream_t stream, const DepthwiseArgs& args, bool transposed) {
  const Gather depth(args.axes[0], transposed), height(args.axes[1], transposed),
      width(args.axes[2], transposed);
  const Strips strips(args.batch, depth.outputs, height.outputs, width.outputs, width.OutputSpacing());
  const Problem problem{args, depth, height, width, strips};
  return ForTypeAndWidth<kDepthwiseAccessBytes>(args.type, args.tiling.width, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int V = lanes();
    auto kernel = DepthwiseDataKernel<T, V, kAnyStride>;
    if (width.scale == 1) kernel = DepthwiseDataKernel<T, V, 1>;
    if constexpr (V > 1) {
      if (width.scale == 2) kernel = DepthwiseDataKernel<T, V, 2>;
    }
    kernel<<<args.tiling.Grid(args.channels), args.tiling.Block(), 0, stream>>>(problem);
    if (args.moments) {
      MergeParts<Moments<float>>(stream, args.workspace, args.tiling.blocks, args.channels, args.moments);
    }
  });
}

}  // namespace

cudaError_t DepthwiseFprop(cudaStream_t stream, const DepthwiseArgs& args) {
  return Launch(stream, args, false);
}

cudaError_t DepthwiseDgrad(cudaStream_t stream, const DepthwiseArgs& args) {
  return Launch(stream, args, true);
}

}  // namespace jcc
