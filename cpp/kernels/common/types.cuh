// The types of elements. Only those that have an `Element` exist, so any other is a compile error.
#pragma once

#include "kernels/common/basics.h"

namespace jcc {

template <typename A, typename B>
constexpr bool kIsSame = false;
template <typename A>
constexpr bool kIsSame<A, A> = true;

// Each half type also works on a pair in one word, whose first element is in the low bits.
struct Half {
  uint16_t bits;

  Half() = default;
  __device__ explicit Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ explicit operator float() const { return Of(bits, 0); }

  static __device__ float Of(uint32_t pair, int index) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<uint16_t>(index ? pair >> 16 : pair)));
    return x;
  }

  static __device__ uint32_t Pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return Half(first).bits | Half(second).bits << 16;
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  __device__ explicit BFloat16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    const uint32_t all = __float_as_uint(x);
    bits = x == x ? (all + 0x7fff + (all >> 16 & 1)) >> 16 : 0x7fff;  // Ties go to the even one.
#endif
  }
  __device__ explicit operator float() const { return Of(bits, 0); }

  static __device__ float Of(uint32_t pair, int index) {
    return __uint_as_float(index ? pair & 0xffff0000u : pair << 16);
  }

  static __device__ uint32_t Pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return BFloat16(first).bits | BFloat16(second).bits << 16;
#endif
  }
};

template <typename T>
struct Element;

template <>
struct Element<Half> {
  using Accumulator = float;
};

template <>
struct Element<BFloat16> {
  using Accumulator = float;
};

template <>
struct Element<float> {
  using Accumulator = float;
};

template <>
struct Element<double> {
  using Accumulator = double;
};

template <typename T>
using Accumulator = typename Element<T>::Accumulator;

// The types of a kernel for tensor cores: what it reads from memory, what it multiplies, and what it writes.
template <typename StoredType, typename OperandType, typename ResultType>
struct Roles {
  using Stored = StoredType;
  using Operand = OperandType;
  using Result = ResultType;
};

template <typename Types>
constexpr bool kConverts = !kIsSame<typename Types::Stored, typename Types::Operand>;

template <typename T, typename A>
__device__ A RoundTo(A x) {
  return static_cast<float>(T(x));
}

template <typename A>
__device__ A Infinity() {
  return __int_as_float(0x7f800000);
}

template <typename A>
__device__ A NotANumber() {
  return __int_as_float(0x7fffffff);
}

// Defines a function of two pairs as one instruction.
#define JCC_ON_PAIRS(name, instruction)                                       \
  template <typename T>                                                       \
  __device__ uint32_t name(uint32_t a, uint32_t b) {                          \
    static_assert(kIsSame<T, Half> || kIsSame<T, BFloat16>);                  \
    uint32_t result;                                                          \
    if constexpr (kIsSame<T, Half>) {                                         \
      asm(instruction ".f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));  \
    } else {                                                                  \
      asm(instruction ".bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    }                                                                         \
    return result;                                                            \
  }

// These need sm80, or for bfloat16 some need sm90. A comparison sets all bits of an element where it holds.
JCC_ON_PAIRS(MaxOrNan, "max.NaN")
JCC_ON_PAIRS(MinOfNumbers, "min")
JCC_ON_PAIRS(GreaterOrNan, "set.gtu.u32")
JCC_ON_PAIRS(Equal, "set.eq.u32")

template <typename T>
constexpr bool kComparesPairs = kIsSame<T, Half> || (kIsSame<T, BFloat16> && __CUDA_ARCH__ >= 900);

template <typename T>
__device__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(kIsSame<T, Half> || kIsSame<T, BFloat16>);
  uint32_t result;
  if constexpr (kIsSame<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

}  // namespace jcc
