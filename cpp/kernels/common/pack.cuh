// Vectorised loads and stores, and dispatch on the element type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "kernels/common/launch.h"

namespace jcc {

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
using HalfPair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// V adjacent elements that move as one access. They are held as words, so that half types stay two to a
// register until they are used.
template <typename T, int V>
struct alignas(sizeof(T) * V) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && V > 1;
  using Word = std::conditional_t<kPaired, uint32_t, T>;
  using A = Accumulator<T>;
  Word words[kPaired ? V / 2 : V];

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
      for (int i = 0; i < V / 2; ++i) {
        if constexpr (std::is_same_v<T, __half>) {
          __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
          memcpy(&pack.words[i], &pair, sizeof(Word));
        } else {
          __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
          memcpy(&pack.words[i], &pair, sizeof(Word));
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) pack.words[i] = static_cast<T>(values[i]);
    }
    return pack;
  }

  __device__ void Store(T* target) const { *reinterpret_cast<Pack*>(target) = *this; }

  __device__ HalfPair<T> PairAt(int word) const {
    HalfPair<T> pair;
    memcpy(&pair, &words[word], sizeof(Word));
    return pair;
  }

  template <typename Change>
  __device__ Pack MapPairs(Change change) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < V / 2; ++i) {
      const HalfPair<T> pair = change(PairAt(i));
      memcpy(&pack.words[i], &pair, sizeof(Word));
    }
    return pack;
  }

  __device__ A operator[](int i) const {
    if constexpr (!kPaired) {
      return static_cast<A>(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(i % 2 ? words[i / 2] >> 16 : words[i / 2]));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    }
  }
};

template <int N>
using Int = std::integral_constant<int, N>;

// Returns launch(T{}).
template <typename Launch>
cudaError_t ForType(DType type, Launch launch) {
  switch (type) {
    case DType::kF16:
      return launch(__half{});
    case DType::kBF16:
      return launch(__nv_bfloat16{});
    case DType::kF32:
      return launch(float{});
    default:
      return launch(double{});
  }
}

template <typename Launch>
cudaError_t ForHalfType(DType type, Launch launch) {
  return type == DType::kF16 ? launch(__half{}) : launch(__nv_bfloat16{});
}

// Calls launch(T{}, Int<V>{}), where V is 1 or fills `kBytes`, and returns the launch's status.
template <int kBytes, typename Launch>
cudaError_t ForTypeAndWidth(DType type, int width, Launch launch) {
  return ForType(type, [&](auto element) {
    constexpr int kWide = kBytes / sizeof(element);
    if constexpr (kWide == 1) {
      return cudaErrorNotSupported;  // A kernel of narrow accesses has no float64 form.
    } else {
      if (width == kWide) {
        launch(element, Int<kWide>{});
      } else if (width == 1) {
        launch(element, Int<1>{});
      } else {
        return cudaErrorInvalidValue;
      }
      return cudaGetLastError();
    }
  });
}

// The first of a thread's columns under a Tiling.
template <int V>
__device__ int64_t FirstColumn() {
  return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * V;
}

}  // namespace jcc
