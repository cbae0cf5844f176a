// How a thread of a batch-norm kernel walks its columns.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/norm.h"
#include "kernels/reduce.cuh"

namespace jcc {

// A reduction walks backwards and the pass after it forwards, so each starts on what its predecessor
// left in the L2 cache.
enum class Walk { kForwards, kBackwards };

// U rows of one thread, whose loads are all in flight before the first is used.
template <typename T, int V, int U>
struct Rows {
  const NormArgs& args;
  int64_t first, column;

  __device__ int64_t Row(int u) const { return first + u * blockDim.y; }
  __device__ bool Has(int u) const { return Row(u) < args.rows; }
  __device__ int64_t Offset(int u) const { return Row(u) * args.columns + column; }

  __device__ void Load(const void* data, Pack<T, V> (&packs)[U]) const {
#pragma unroll
    for (int u = 0; u < U; ++u)
      packs[u] = Pack<T, V>::LoadOrZero(Has(u), static_cast<const T*>(data) + Offset(u));
  }

  __device__ void Store(int u, const Accumulator<T> (&values)[V]) const {
    if (Has(u)) Pack<T, V>::Round(values).Store(static_cast<T*>(args.out) + Offset(u));
  }

  __device__ bool Unmasked(int u) const {
    return Has(u) && (!args.mask || args.mask[args.mask_per_row ? Row(u) : Offset(u)]);
  }
};

template <typename T, int V, int U, Walk kWalk, typename Visit>
__device__ __forceinline__ void ForEachRows(const NormArgs& args, Visit visit) {
  const int64_t column = FirstColumn<V>();
  if (column >= args.columns) return;
  const int height = U * blockDim.y;
  for (int64_t done = int64_t{blockIdx.y} * height; done < args.rows; done += int64_t{gridDim.y} * height) {
    int64_t first = done + threadIdx.y;
    if constexpr (kWalk == Walk::kBackwards) {
      // Whole tiles are mirrored. The ragged one stays last, so that no row is negative.
      const int64_t whole = args.rows - args.rows % height;
      if (done < whole) first = whole - height - done + threadIdx.y;
    }
    visit(Rows<T, V, U>{args, first, column});
  }
}

// The first N rows of per-channel values, at this thread's columns.
template <int N, typename A, int V>
__device__ void LoadVectors(const NormArgs& args, const void* rows, A (&values)[N][V]) {
  const A* vectors = static_cast<const A*>(rows);
  const int channels = args.channels;
  int channel = static_cast<uint32_t>(FirstColumn<V>()) % channels;
#pragma unroll
  for (int v = 0; v < V; ++v) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n][v] = vectors[int64_t{n} * channels + channel];
    channel = channel + 1 == channels ? 0 : channel + 1;
  }
}

// The pixels that share a row count as more parts of each channel.
template <typename State>
void MergeChannels(cudaStream_t stream, const NormArgs& args) {
  const int parts = args.tiling.blocks * (args.columns / args.channels);
  MergeParts<State>(stream, args.workspace, parts, args.channels, args.reduced);
}

}  // namespace jcc
