// On finite data the first kernel reads one image, and the second does nothing.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/indexing.h"
#include "kernels/common/pack.cuh"
#include "kernels/mend/args.h"

namespace jcc {

template <typename T>
__global__ void __launch_bounds__(kBlockThreads) ScanKernel(const ScanArgs args) {
  constexpr int V = 16 / sizeof(T);
  const T* data = static_cast<const T*>(args.data);
  const int64_t whole = args.count / V * V;
  Accumulator<T> zero = 0;  // Zero times what is not finite is NaN.
#pragma unroll 4
  for (int64_t i = FirstColumn<V>(); i < whole; i += int64_t{gridDim.x} * kBlockThreads * V) {
    const auto pack = Pack<T, V>::Load(data + i);
#pragma unroll
    for (int v = 0; v < V; ++v) zero += 0 * pack[v];
  }
  if (whole + threadIdx.x < args.count) zero += 0 * Pack<T, 1>::Load(data + whole + threadIdx.x)[0];
  const bool found = __syncthreads_or(zero != 0);
  if (threadIdx.x == 0) args.findings[blockIdx.x] = found;
}

// One element of the convolution, by its definition.
template <typename T>
__device__ Accumulator<T> Convolved(const MendArgs& args, int64_t pixel, int channel) {
  using A = Accumulator<T>;
  const int terms = args.transposed ? args.outs : args.ins, width = args.transposed ? args.ins : args.outs;
  const int group = channel / width, all_outs = args.groups * args.outs;
  int written[3];
  for (int i = 2; i >= 0; --i) {
    const int size = args.transposed ? args.axes[i].input : args.axes[i].output;
    written[i] = pixel % size;
    pixel /= size;
  }
  A sum = 0;
  for (int tap = 0; tap < TapCount(args.axes) && sum == sum; ++tap) {
    const int64_t source = SourceOf(args.axes, args.transposed, pixel, written, tap);
    if (source < 0) continue;
    const T* in = static_cast<const T*>(args.in) + (source * args.groups + group) * terms;
    const T* weights = static_cast<const T*>(args.kernel) + int64_t{tap} * args.ins * all_outs +
                       (args.transposed ? int64_t{channel % width} * all_outs + group * args.outs : channel);
    for (int64_t term = 0; term < terms; ++term) {
      sum += static_cast<A>(in[term]) * static_cast<A>(weights[args.transposed ? term : term * all_outs]);
    }
  }
  return sum;
}

template <typename T, typename Result, typename F>
__global__ void __launch_bounds__(kBlockThreads) MendKernel(const __grid_constant__ MendArgs args) {
  using A = Accumulator<T>;
  bool found = false;
  for (int i = threadIdx.x; i < args.finding_count; i += kBlockThreads) found |= args.findings[i];
  if (!__syncthreads_or(found)) return;

  const int channels = args.groups * (args.transposed ? args.ins : args.outs);
  int64_t count = int64_t{args.batch} * channels;
  for (const WindowAxis& axis : args.axes) count *= args.transposed ? axis.input : axis.output;
  Result* out = static_cast<Result*>(args.out);
  for (int64_t i = FirstColumn<1>(); i < count; i += int64_t{gridDim.x} * kBlockThreads) {
    if (!isnan(static_cast<A>(out[i]))) continue;
    const int channel = i % channels;
    A value = Convolved<T>(args, i / channels, channel);
    if (args.scale) value *= static_cast<const A*>(args.scale)[channel];
    if (args.bias) value += static_cast<const A*>(args.bias)[channel];
    if (args.residual) value += static_cast<A>(static_cast<const T*>(args.residual)[i]);
    out[i] = static_cast<Result>(MakeActivation<F>(args.alpha).Value(value));
  }
}

}  // namespace jcc
