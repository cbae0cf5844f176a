// Depthwise fprop and dgrad. Both gather: they differ only in which taps and inputs reach an output.
#include <numeric>

#include "kernels/common/activation.cuh"
#include "kernels/depthwise/strips.cuh"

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
  Divisor stride, period, spacing{1};
  int lift;  // Keeps what `stride` divides from being negative.

  Gather(const WindowAxis& axis, bool transposed)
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
    if (transposed) input_step = axis.dilation * period.value / axis.stride;
    spacing = Divisor(input_step);
    if (!transposed) return;
    tap_step = -static_cast<int>(period.value);
    scale = 1;
    offset = axis.before + (phased ? lift * axis.stride : -(kernel - 1) * dilation);
  }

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

  // Without those that fall on padding.
  __device__ Taps Inside(const Taps& taps) const {
    const int skipped = spacing.Divide(max(0, -taps.first_input) + input_step - 1);
    const int reached = spacing.Divide(max(0, inputs - taps.first_input) + input_step - 1);
    return {taps.first_input + skipped * input_step, taps.first_tap + skipped * tap_step,
            min(taps.count, reached) - skipped};
  }
};

struct Problem {
  DepthwiseArgs args;
  Gather depth, height, width;
  Strips strips;
};

// Adds groups of K taps along the width, from every row of the kernel, while that many are left.
template <int S, int K, typename T, int V>
__device__ __forceinline__ void AddTaps(const Problem& p, const Strip& strip, int column, const Taps& depths,
                                        const Taps& heights, Taps& widths, float (&sums)[kStrip][V]) {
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
        const T* weights = Step(static_cast<const T*>(p.args.b) + column, tap, pixel_bytes);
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
__device__ __forceinline__ void Convolve(const Problem& p, const Strip& strip, int column,
                                         float (&sums)[kStrip][V]) {
  const Taps depths = p.depth.Of(strip.depth), heights = p.height.Inside(p.height.Of(strip.height));
  Taps widths = p.width.Of(strip.first);
  if constexpr (S == 1) AddTaps<S, 7, T>(p, strip, column, depths, heights, widths, sums);
  if constexpr (S != kAnyStride) {
    AddTaps<S, 5, T>(p, strip, column, depths, heights, widths, sums);
    AddTaps<S, 3, T>(p, strip, column, depths, heights, widths, sums);
    AddTaps<S, 2, T>(p, strip, column, depths, heights, widths, sums);
  }
  AddTaps<S, 1, T>(p, strip, column, depths, heights, widths, sums);
}

template <typename T, int V, int S>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    StripsDataKernel(const __grid_constant__ Problem p) {
  const DepthwiseArgs& args = p.args;
  const int column = FirstColumn<V>();
  const uint32_t count = column < args.channels ? p.strips.count : 0;
  RunningMoments<T, V> running;
  for (uint32_t index = blockIdx.y * blockDim.y + threadIdx.y; index < count;
       index += gridDim.y * blockDim.y) {
    const Strip strip = p.strips[index];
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
    if (args.activation.kind != ActivationKind::kIdentity) {
      WithActivation(args.activation.kind, static_cast<float>(args.activation.alpha), [&](auto activation) {
        update([&](float sum, int, int) { return activation.Value(sum); });
      });
    }
    T* first = out.At(strip.sample, strip.depth, strip.height, strip.first, column);
#pragma unroll
    for (int i = 0; i < kStrip; ++i) {
      if (strip.first + i * p.strips.spacing >= out.width) break;
      const auto rounded = Pack<T, V>::Round(sums[i]);
      rounded.Store(Step(first, i, p.strips.spacing * pixel_bytes));
      if (args.moments) running.Add(rounded);
    }
  }
  if (args.moments) running.Write(args.channels, args.workspace);
}

cudaError_t Launch(cudaStream_t stream, const DepthwiseArgs& args, bool transposed) {
  const Gather depth(args.axes[0], transposed), height(args.axes[1], transposed),
      width(args.axes[2], transposed);
  const Strips strips(args.batch, depth.outputs, height.outputs, width.outputs,
                      StripSpacing(args.axes[2], transposed));
  const Problem problem{args, depth, height, width, strips};
  return ForTypeAndWidth<kDepthwiseAccessBytes>(args.type, args.tiling.width, [&](auto element, auto lanes) {
    using T = decltype(element);
    constexpr int V = lanes();
    auto kernel = StripsDataKernel<T, V, kAnyStride>;
    if (width.scale == 1) kernel = StripsDataKernel<T, V, 1>;
    if constexpr (V > 1) {
      if (width.scale == 2) kernel = StripsDataKernel<T, V, 2>;
    }
    kernel<<<args.tiling.Grid(args.channels), args.tiling.Block(), 0, stream>>>(problem);
    if (args.moments) {
      MergeParts<Moments<float>>(stream, args.workspace, args.tiling.blocks, args.channels, args.moments);
    }
  });
}

}  // namespace

cudaError_t StripsFprop(cudaStream_t stream, const DepthwiseArgs& args) {
  return Launch(stream, args, false);
}

cudaError_t StripsDgrad(cudaStream_t stream, const DepthwiseArgs& args) { return Launch(stream, args, true); }

}  // namespace jcc
