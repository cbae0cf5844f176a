// Activations as functors, with jax.nn's values and gradients, NaN and infinity included.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

// The float64 forms are called rather than inlined: unrolled, they would be most of the code to compile.
__device__ inline float Exp(float x) { return __expf(x); }
__device__ __noinline__ inline double Exp(double x) { return exp(x); }
__device__ inline float Sigmoid(float x) {
  constexpr float kLog2E = 1.442695041f;
  float power;  // Exp would spend three instructions on results that vanish beside the 1.
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
  return __fdividef(1.0f, 1.0f + power);
}
__device__ __noinline__ inline double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
__device__ inline float Divide(float a, float b) { return __fdividef(a, b); }
__device__ __noinline__ inline double Divide(double a, double b) { return a / b; }

// By Abramowitz and Stegun's formula 26.2.17, which is within 1e-7 and a quarter of erfc's length.
__device__ inline float NormalCdf(float x) {
  const float t = Divide(1.0f, 1 + 0.2316419f * fabsf(x));
  const float series =
      0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const float tail = 0.3989422804f * Exp(x * x / -2) * t * series;
  return x < 0 ? tail : 1 - tail;
}
__device__ __noinline__ inline double NormalCdf(double x) { return normcdf(x); }

// For x <= 0, where a short series covers what cancellation would spoil.
__device__ inline float Expm1(float x) {
  return x > -0.125f ? x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f)))))
                     : Exp(x) - 1;
}
__device__ __noinline__ inline double Expm1(double x) { return expm1(x); }

// Likewise, by the series of 2 atanh(x / (2 + x)).
__device__ inline float Log1p(float x) {
  const float s = __fdividef(x, 2 + x), square = s * s;
  return x > -0.25f ? 2 * s * (1 + square * (1 / 3.f + square * (1 / 5.f + square * (1 / 7.f))))
                    : __logf(1 + x);
}
__device__ __noinline__ inline double Log1p(double x) { return log1p(x); }

// Each has Value(x) and Gradient(x, dy). The invertible ones also work back from their output y.
template <typename A>
struct Identity {
  __device__ A Value(A x) const { return x; }
  __device__ A Gradient(A, A dy) const { return dy; }
  __device__ A GradientFromOutput(A, A dy) const { return dy; }
  __device__ A Inverse(A y) const { return y; }
};

template <typename A>
struct Relu {
  __device__ A Value(A x) const { return x < 0 ? A{0} : x; }
  __device__ A Gradient(A x, A dy) const { return x > 0 ? dy : A{0}; }
};

template <typename A>
struct Relu6 {
  __device__ A Value(A x) const { return x < 0 ? A{0} : (x > 6 ? A{6} : x); }
  __device__ A Gradient(A x, A dy) const { return x > 0 && x < 6 ? dy : A{0}; }
};

template <typename A>
struct LeakyRelu {
  A alpha, reciprocal = 1 / alpha;
  __device__ A Value(A x) const { return x >= 0 ? x : alpha * x; }
  __device__ A Gradient(A x, A dy) const { return x >= 0 ? dy : alpha * dy; }
  __device__ A GradientFromOutput(A y, A dy) const { return Gradient(y, dy); }
  __device__ A Inverse(A y) const { return y >= 0 ? y : y * reciprocal; }
};

template <typename A>
struct Elu {
  A alpha, reciprocal = 1 / alpha;
  __device__ A Value(A x) const { return x > 0 ? x : alpha * Expm1(x); }
  __device__ A Gradient(A x, A dy) const { return x > 0 ? dy : dy * alpha * Exp(x); }
  __device__ A GradientFromOutput(A y, A dy) const { return y > 0 ? dy : dy * (y + alpha); }
  __device__ A Inverse(A y) const {
    constexpr A kLeast = 0x1p-24 - 1;  // The true inverse is infinite at saturation.
    const A ratio = y * reciprocal;
    return y > 0 ? y : Log1p(ratio < kLeast ? kLeast : ratio);
  }
};

template <typename A>
struct Silu {
  __device__ A Value(A x) const { return x * Sigmoid(x); }
  __device__ A Gradient(A x, A dy) const {
    const A s = Sigmoid(x);
    return dy * (s + x * (s * (1 - s)));
  }
};

// jax.nn.gelu's default, the tanh form, written as a sigmoid.
template <typename A>
struct Gelu {
  static constexpr A kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  __device__ A Value(A x) const { return x * Sigmoid(x * (kLinear + kCubic * x * x)); }
  __device__ A Gradient(A x, A dy) const {
    const A s = Sigmoid(x * (kLinear + kCubic * x * x));
    return dy * (s + x * (s * (1 - s)) * (kLinear + 3 * kCubic * x * x));
  }
};

template <typename A>
struct HardSwish {
  __device__ A Value(A x) const { return x * (Relu6<A>{}.Value(x + 3) * A{1 / 6.}); }
  __device__ A Gradient(A x, A dy) const {
    return (dy * Relu6<A>{}.Value(x + 3) + Relu6<A>{}.Gradient(x + 3, dy * x)) * A{1 / 6.};
  }
};

template <typename A>
struct Logistic {
  __device__ A Value(A x) const { return Sigmoid(x); }
  __device__ A Gradient(A x, A dy) const {
    const A s = Sigmoid(x);
    return dy * (s * (1 - s));
  }
};

template <typename A>
struct Tanh {
  __device__ A Value(A x) const {
    const A below = Expm1(-2 * fabs(x));
    return copysign(Divide(below, below + 2), x);
  }
  __device__ A Gradient(A x, A dy) const {
    const A y = Value(x);
    return dy * ((1 + y) * (1 - y));
  }
};

template <typename A>
struct GeluExact {
  static constexpr A kDensityAtZero = 0.3989422804014327;
  __device__ A Value(A x) const { return x * NormalCdf(x); }
  __device__ A Gradient(A x, A dy) const {
    return dy * (NormalCdf(x) + x * kDensityAtZero * Exp(x * x / -2));
  }
};

// The kernels wait on memory, so one uniform branch around a run of elements costs nothing, and saves
// compiling each kernel once per activation.
template <typename A, typename Use>
__device__ __forceinline__ void WithInvertible(ActivationKind kind, A alpha, Use use) {
  if (kind == ActivationKind::kLeakyRelu) {
    use(LeakyRelu<A>{alpha});
  } else if (kind == ActivationKind::kElu) {
    use(Elu<A>{alpha});
  } else {
    use(Identity<A>{});
  }
}

template <typename Use>
__device__ __forceinline__ void WithCommon(const Activation& activation, Use use) {
  if (activation.kind == ActivationKind::kRelu) {
    use(Relu<float>{});
  } else if (activation.kind == ActivationKind::kLeakyRelu) {
    use(LeakyRelu<float>{static_cast<float>(activation.alpha)});
  } else if (activation.kind == ActivationKind::kRelu6) {
    use(Relu6<float>{});
  } else if (activation.kind == ActivationKind::kSilu) {
    use(Silu<float>{});
  } else {
    use(Identity<float>{});
  }
}

template <typename A, typename Use>
__device__ __forceinline__ void WithActivation(ActivationKind kind, A alpha, Use use) {
  if (kind == ActivationKind::kRelu) {
    use(Relu<A>{});
  } else if (kind == ActivationKind::kRelu6) {
    use(Relu6<A>{});
  } else if (kind == ActivationKind::kSilu) {
    use(Silu<A>{});
  } else if (kind == ActivationKind::kGelu) {
    use(Gelu<A>{});
  } else if (kind == ActivationKind::kHardSwish) {
    use(HardSwish<A>{});
  } else if (kind == ActivationKind::kSigmoid) {
    use(Logistic<A>{});
  } else if (kind == ActivationKind::kTanh) {
    use(Tanh<A>{});
  } else if (kind == ActivationKind::kGeluExact) {
    use(GeluExact<A>{});
  } else {
    WithInvertible(kind, alpha, use);
  }
}

}  // namespace jcc
