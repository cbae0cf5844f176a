// Which tap of a window has the largest value, in each of V adjacent channels.
#pragma once

#include "kernels/common/pack.cuh"

namespace jcc {

template <int kBytes>
struct Unsigned;
template <>
struct Unsigned<1> {
  using Type = uint8_t;
};
template <>
struct Unsigned<2> {
  using Type = uint16_t;
};
template <>
struct Unsigned<4> {
  using Type = uint32_t;
};
template <>
struct Unsigned<8> {
  using Type = uint64_t;
};

// V taps of one byte each, which move as one access.
template <int V>
struct Winners {
  typename Unsigned<V>::Type bits;

  __device__ int operator[](int v) const { return static_cast<uint32_t>(bits >> 8 * v) & 0xff; }
  __device__ void Set(int v, int tap) { bits |= static_cast<decltype(bits)>(tap) << 8 * v; }
};

// Each channel's largest value so far, and what is known of its taps.
template <typename T, int V>
class Leaders {
 public:
  __device__ Leaders() {
#pragma unroll
    for (int v = 0; v < V; ++v) best_[v] = -Infinity<Accumulator<T>>();
  }

  __device__ Pack<T, V> Best() const { return Pack<T, V>::Round(best_); }

  __device__ Winners<V> Taps() const {
    Winners<V> winners{};
#pragma unroll
    for (int v = 0; v < V; ++v) winners.Set(v, taps_[v]);
    return winners;
  }

 protected:
  Accumulator<T> best_[V];
  int taps_[V] = {};
};

// The first of equal values wins. A NaN beats any number, and nothing beats a NaN.
template <typename T, int V, bool kPaired = Pack<T, V>::kPaired && kComparesPairs<T>>
class Contest : public Leaders<T, V> {
  using Leaders<T, V>::best_, Leaders<T, V>::taps_;

 public:
  __device__ void Enter(const Pack<T, V>& values, int tap) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const bool wins = !(values[v] <= best_[v]) && best_[v] == best_[v];
      best_[v] = wins ? values[v] : best_[v];
      taps_[v] = wins ? tap : taps_[v];
    }
  }
};

// The same for half types, with two channels in each instruction.
template <typename T, int V>
class Contest<T, V, true> {
 public:
  __device__ void Enter(const Pack<T, V>& values, int tap) {
#pragma unroll
    for (int i = 0; i < V / 2; ++i) {
      const uint32_t best = best_.words[i];
      const uint32_t wins = GreaterOrNan<T>(values.words[i], best) & Equal<T>(best, best);
      best_.words[i] = (values.words[i] & wins) | (best_.words[i] & ~wins);
      taps_[i] = (tap * 0x10001 & wins) | (taps_[i] & ~wins);
    }
  }

  __device__ Pack<T, V> Best() const { return best_; }

  __device__ Winners<V> Taps() const {
    static_assert(V == 8);
    constexpr int kEvenBytes = 0x6420;
    return {__byte_perm(taps_[0], taps_[1], kEvenBytes) |
            uint64_t{__byte_perm(taps_[2], taps_[3], kEvenBytes)} << 32};
  }

 private:
  Pack<T, V> best_ = Contest<T, V, false>().Best();
  uint32_t taps_[V / 2] = {};
};

}  // namespace jcc
