// Per-column reductions in a fixed order, with no atomics, so that results repeat bit for bit.
//
// Each block writes its partial results to a workspace of shape (fields, parts, columns). A second kernel
// merges the parts.
#pragma once

#include "kernels/common/pack.cuh"

namespace jcc {

template <typename A, int N>
struct Sums {
  using Value = A;
  static constexpr int kFields = N;
  A fields[N];

  __device__ void Merge(const Sums& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) fields[i] += other.fields[i];
  }
};

// Count, mean and biased variance. Merging never squares a mean, so a large one does no harm.
template <typename A>
struct Moments {
  using Value = A;
  static constexpr int kFields = kMomentFields;
  A fields[kFields];

  // From the sums of deviations from `origin`, and of their squares.
  static __device__ Moments Around(A origin, A count, A sum, A squares) {
    const A weight = 1 / max(count, A{1}), drift = sum * weight, variance = squares * weight - drift * drift;
    return {{count, origin + drift, variance < 0 ? A{0} : variance}};
  }

  __device__ void Merge(const Moments& other) {
    const A count = fields[0] + other.fields[0];
    const A theirs = other.fields[0] / max(count, A{1}), ours = 1 - theirs;
    const A step = other.fields[1] - fields[1];
    fields[0] = count;
    fields[1] += isfinite(step) ? step * theirs : other.fields[1];  // An infinite mean stays so.
    fields[2] = ours * fields[2] + theirs * other.fields[2] + (step * ours) * (step * theirs);
  }
};

// Merges the states of a block's rows into those of its first row. Every thread must call it.
template <int kThreads, typename State, int V>
__device__ void MergeRows(State (&states)[V]) {
  const uint2 own = ThreadAfresh();
  __shared__ State shared[V][kThreads];
  const int thread = own.y * blockDim.x + own.x;
  for (int live = blockDim.y; live > 1;) {
    const int kept = (live + 1) / 2;
    if (own.y >= kept && own.y < live) {
#pragma unroll
      for (int v = 0; v < V; ++v) shared[v][thread] = states[v];
    }
    __syncthreads();
    if (own.y + kept < live) {
#pragma unroll
      for (int v = 0; v < V; ++v) states[v].Merge(shared[v][thread + kept * blockDim.x]);
    }
    live = kept;
  }
}

// Writes this block's part, as part blockIdx.y of gridDim.y. Every thread must call it.
template <typename State, int V>
__device__ void WritePart(State (&states)[V], int64_t columns, void* workspace) {
  MergeRows<kBlockThreads>(states);
  const uint2 own = ThreadAfresh();
  const int64_t column = FirstColumn<V>(own);
  if (own.y > 0 || column >= columns) return;
#pragma unroll
  for (int field = 0; field < State::kFields; ++field) {
    auto* part = static_cast<typename State::Value*>(workspace) + (field * gridDim.y + blockIdx.y) * columns;
#pragma unroll
    for (int v = 0; v < V; ++v) part[column + v] = states[v].fields[field];
  }
}

template <typename State, typename Out>
__global__ void __launch_bounds__(kMergeThreads) MergePartsKernel(const MergeArgs args) {
  const auto* __restrict__ workspace = static_cast<const typename State::Value*>(args.workspace);
  const int parts = args.parts;
  const int64_t columns = args.columns;
  const int64_t column = FirstColumn<1>();
  State total[1] = {};
  if (column < columns) {
#pragma unroll 4
    for (int part = threadIdx.y; part < parts; part += blockDim.y) {
      State state;
#pragma unroll
      for (int field = 0; field < State::kFields; ++field) {
        state.fields[field] = workspace[(int64_t{field} * parts + part) * columns + column];
      }
      total[0].Merge(state);
    }
  }
  MergeRows<kMergeThreads>(total);
  if (threadIdx.y > 0 || column >= columns) return;
#pragma unroll
  for (int field = 0; field < State::kFields; ++field) {
    static_cast<Out*>(args.out)[field * columns + column] = static_cast<Out>(total[0].fields[field]);
  }
}

// One thread's moments of V columns, as sums of deviations from the first values that it saw.
template <typename T, int V>
struct RunningMoments {
  using A = Accumulator<T>;
  A count = 0, sum[V] = {}, squares[V] = {};
  Pack<T, V> origin = {};

  __device__ void Add(const Pack<T, V>& values) { Add<1>({values}, 1); }

  // Those of `rows` whose bit is set. Without gaps the first one's must be. It has no branch for each.
  template <int N, bool kHasGaps = false>
  __device__ __forceinline__ void Add(const Pack<T, V> (&rows)[N], uint32_t counted) {
    if (count == 0) {
#pragma unroll
      for (int i = kHasGaps ? N - 1 : 0; i >= 0; --i)
        origin = !kHasGaps || counted >> i & 1 ? rows[i] : origin;
      origin = origin.Map([](A x, int) { return isfinite(x) ? x : 0; });
    }
    count += __popc(counted);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Pack<T, V> values = counted >> i & 1 ? rows[i] : origin;
#pragma unroll
      for (int v = 0; v < V; ++v) {
        const A deviation = values[v] - origin[v];
        sum[v] += deviation;
        squares[v] += deviation * deviation;
      }
    }
  }

  __device__ void Finish(Moments<A> (&moments)[V]) const {
#pragma unroll
    for (int v = 0; v < V; ++v) moments[v] = Moments<A>::Around(origin[v], count, sum[v], squares[v]);
  }

  // Every thread must call it.
  __device__ void Write(int64_t columns, void* workspace) const {
    Moments<A> moments[V];
    Finish(moments);
    WritePart(moments, columns, workspace);
  }
};

}  // namespace jcc
