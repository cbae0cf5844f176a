// Vectorised loads and stores.
#pragma once

#include "kernels/common/types.cuh"

namespace jcc {

template <typename T, bool kPaired>
struct WordOf {
  using Type = T;
};

template <typename T>
struct WordOf<T, true> {
  using Type = uint32_t;
};

// V adjacent elements that move as one access. They are held as words, so that half types stay two to a
// register until they are used.
template <typename T, int V>
struct alignas(Min(sizeof(T) * V, 16)) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && V > 1;
  using A = Accumulator<T>;
  typename WordOf<T, kPaired>::Type words[kPaired ? V / 2 : V];

  static __device__ Pack Load(const T* source) { return *reinterpret_cast<const Pack*>(source); }

  static __device__ Pack LoadOrZero(bool valid, const T* source) {
    Pack pack{};
    if (valid) pack = Load(source);
    return pack;
  }

  static __device__ Pack Round(const A (&values)[V]) {
    Pack pack;
    if constexpr (kPaired) {
#pragma unroll
      for (int i = 0; i < V / 2; ++i) pack.words[i] = T::Pair(values[2 * i], values[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) pack.words[i] = static_cast<T>(values[i]);
    }
    return pack;
  }

  template <typename Other>
  static __device__ Pack Round(const Pack<Other, V>& other) {
    if constexpr (kIsSame<Other, T>) {
      return other;
    } else {
      return Round(other.words);
    }
  }

  template <typename Stored>
  static __device__ Pack LoadRounded(const Stored* source) {
    return Round(Pack<Stored, V>::Load(source));
  }

  __device__ void Store(T* target) const { *reinterpret_cast<Pack*>(target) = *this; }

  template <typename Change>
  __device__ Pack Map(Change change) const {
    A values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = change((*this)[i], i);
    return Round(values);
  }

  template <typename Change>
  __device__ Pack MapPairs(Change change) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < V / 2; ++i) pack.words[i] = change(words[i]);
    return pack;
  }

  __device__ A operator[](int i) const {
    if constexpr (kPaired) {
      return T::Of(words[i / 2], i % 2);
    } else {
      return static_cast<A>(words[i]);
    }
  }
};

// The first of a thread's columns, where each has V and a block's rows of threads have the same ones.
template <int V>
__device__ int64_t FirstColumn(const uint2& thread = {threadIdx.x, threadIdx.y}) {
  return (int64_t{blockIdx.x} * blockDim.x + thread.x) * V;
}

// threadIdx, for after a main loop. The compiler would keep what follows from it in registers, or spill that.
__device__ inline uint2 ThreadAfresh() {
  uint2 thread;
  asm volatile("mov.u32 %0, %%tid.x; mov.u32 %1, %%tid.y;" : "=r"(thread.x), "=r"(thread.y));
  return thread;
}

}  // namespace jcc
