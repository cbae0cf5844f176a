// Max pooling, alone or after a norm.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/pool/gather.cuh"
#include "kernels/pool/ties.cuh"
#include "kernels/pool/winners.cuh"

namespace jcc {

template <typename T, int V, bool kBiased, typename Rule>
__device__ __forceinline__ void StoreWinners(const PoolArgs& args, const Rule& contest, int64_t target) {
  Pack<T, V> best = contest.Best();
  if constexpr (kBiased) {
    using A = Accumulator<T>;
    const auto bias = Pack<A, V>::Load(static_cast<const A*>(args.bias) + FirstColumn<V>());
    best = best.Map([&](A y, int v) { return y + bias[v]; });
  }
  best.Store(static_cast<T*>(args.out) + target);
  *reinterpret_cast<Winners<V>*>(args.winners + target) = contest.Taps();
}

// Pools what `prepare` makes of each pack of x. `Rule` is a `Contest`, or `Ties`.
template <typename T, int V, typename Rule, bool kBiased = false, typename Prepare>
__device__ __forceinline__ void PoolBox(const Gather<false>& p, const Box& box, int64_t target,
                                        Prepare prepare) {
  Rule contest;
  p.ForEachPixel<V, 3>(
      box, [&](int64_t offset) { return Pack<T, V>::Load(static_cast<const T*>(p.args.in) + offset); },
      [&](const Pack<T, V>& loaded, int d, int h, int w) {
        contest.Enter(prepare(loaded), p.Tap({d, h, w}, box.at));
      });
  StoreWinners<T, V, kBiased>(p.args, contest, target);
}

template <typename T, int V, typename Rule, bool kBiased>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 1)
    MaxPoolKernel(const __grid_constant__ Gather<false> p) {
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    PoolBox<T, V, Rule, kBiased>(p, box, target, [](const Pack<T, V>& x) { return x; });
  });
}

// The same for a small window in a plane. All its loads are in flight at once, and its taps are constants.
template <typename T, int V, int kHigh, int kWide, bool kBiased>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks)
    SmallMaxPoolKernel(const __grid_constant__ Gather<false> p) {
  const WindowAxis &depth = p.args.axes[0], &height = p.args.axes[1], &width = p.args.axes[2];
  const int channels = p.args.channels;
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    auto start = [&](int i) { return box.at[i] * p.args.axes[i].stride - p.args.axes[i].before; };
    const int plane = start(0), top = start(1), left = start(2);
    const int64_t pixel =
        ((int64_t{box.sample} * depth.input + plane) * height.input + top) * width.input + left;
    const T* row = static_cast<const T*>(p.args.in) + pixel * channels + FirstColumn<V>();
    Contest<T, V> contest;
    Pack<T, V> taps[kHigh][kWide];
#pragma unroll
    for (int h = 0; h < kHigh; ++h, row += int64_t{width.input} * channels) {
      const bool has_row = Within(plane, depth.input) & Within(top + h, height.input);
#pragma unroll
      for (int w = 0; w < kWide; ++w) {
        taps[h][w] = contest.Best();  // Minus infinity, which never wins.
        if (has_row & Within(left + w, width.input)) taps[h][w] = Pack<T, V>::Load(row + w * channels);
      }
    }
#pragma unroll
    for (int tap = 0; tap < kHigh * kWide; ++tap) contest.Enter(taps[tap / kWide][tap % kWide], tap);
    StoreWinners<T, V, kBiased>(p.args, contest, target);
  });
}

template <typename T, int V, typename Rule, typename F>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks)
    NormMaxPoolKernel(const __grid_constant__ Gather<false> p) {
  using A = Accumulator<T>;
  const PoolArgs& args = p.args;
  A vectors[kVectorRows][V];
  int loaded_sample = -1;
  const F activation = MakeActivation<F>(args.alpha);
  p.ForEachBox<V>([&](const Box& box, int64_t target) {
    if (const int sample = args.per_sample ? box.sample : 0; sample != loaded_sample) {
      const A* first =
          static_cast<const A*>(args.vectors) + int64_t{sample} * args.channels + FirstColumn<V>();
      const int64_t row = int64_t{args.per_sample ? args.batch : 1} * args.channels;
#pragma unroll
      for (int i = 0; i < kVectorRows * V; ++i) vectors[i / V][i % V] = first[i / V * row + i % V];
      loaded_sample = sample;
    }
    PoolBox<T, V, Rule>(p, box, target, [&](const Pack<T, V>& loaded) {
      return loaded.Map([&](A x, int v) {
        return activation.Value(fma(x - vectors[kCenter][v], vectors[kGain][v], vectors[kShift][v]));
      });
    });
  });
}

}  // namespace jcc
