// Sum pooling and its adjoint, which serve average pooling and nearest upsampling in both directions.
#include "kernels/pool/gather.cuh"

namespace jcc {
namespace {

// How many of a window's pixels are not padding.
__device__ int CountOf(const PoolArgs& args, const int (&output)[3]) {
  int count = 1;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Span window = WindowOf(args.axes[i], output[i]);
    count *= max(0, window.end - window.first);
  }
  return count;
}

template <typename T, int V, bool kBackward>
__global__ void __launch_bounds__(kBlockThreads, kPoolResidentBlocks + 2)
    SumPoolKernel(const __grid_constant__ Gather<kBackward> p) {
  using A = Accumulator<T>;
  const PoolArgs& args = p.args;
  const A scale = args.scale;
  auto weight_of = [&](const int (&output)[3]) {
    return args.divides_by_count ? scale / CountOf(args, output) : scale;
  };
  p.template ForEachBox<V>([&](const Box& box, int64_t target) {
    A sums[V] = {};
    p.template ForEachPixel<V, kBackward ? 2 : 3>(
        box, [&](int64_t offset) { return Pack<T, V>::Load(static_cast<const T*>(args.in) + offset); },
        [&](const Pack<T, V>& values, int d, int h, int w) {
          const A weight = kBackward ? weight_of({d, h, w}) : A{1};
#pragma unroll
          for (int v = 0; v < V; ++v) sums[v] = fma(values[v], weight, sums[v]);
        });
    if constexpr (!kBackward) {
      const A weight = weight_of(box.at);
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] *= weight;
    }
    Pack<T, V>::Round(sums).Store(static_cast<T*>(args.out) + target);
  });
}

template <bool kBackward>
cudaError_t LaunchSumPool(cudaStream_t stream, const PoolArgs& args) {
  return ForTypeAndWidth<kPoolAccessBytes>(args.type, args.tiling.width, [&](auto element, auto width) {
    Launch(SumPoolKernel<decltype(element), width(), kBackward>, stream, args);
  });
}

}  // namespace

cudaError_t SumPool(cudaStream_t stream, const PoolArgs& args) { return LaunchSumPool<false>(stream, args); }

cudaError_t SumPoolBackward(cudaStream_t stream, const PoolArgs& args) {
  return LaunchSumPool<true>(stream, args);
}

}  // namespace jcc
