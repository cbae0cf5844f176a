// The sum of each channel over the pixels of windows, for a bias's gradient. It is their product with ones:
// plain additions or `mma` would have to wait for the other products, and hold up the prologue.
#pragma once

#include "kernels/halo/hardware.cuh"

namespace jcc {

// So many warpgroups share the pixels, and all their threads must use it.
template <typename T, int kGroups>
class ChannelSums {
 public:
  // The whole block calls it, and then publishes shared memory.
  static __device__ void Prepare() {
    if (threadIdx.x < kOnes) Ones()[threadIdx.x] = T(1.0f);
  }

  // With few channels, a product's further rows take further pixels. `pixels` is a multiple of 16.
  __device__ ChannelSums(const Window& window, int pixels)
      : channels_(window.channels),
        panels_(pixels * channels_ % (kTermsPerProduct * kProductRows) ? 1 : kProductRows / channels_),
        turns_(pixels / (kTermsPerProduct * panels_)) {}

  // Issues the products, which the caller awaits.
  __device__ void Add(const uint8_t* first_pixel, int group) {
    const Operand left =
        Operand(channels_ * kOperandBytes, 8, panels_ > 1 ? kTermsPerProduct : 0).In(first_pixel);
    const Operand ones = Operand(kColumnBytes, 0).In(Ones());
    const int advance = panels_ * kTermsPerProduct * channels_ / kPieceChannels;
    ForEachProduct<1>(turns_ * group / kGroups, turns_ * (group + 1) / kGroups, [&](int turn) {
      MultiplyAdd<T, true, false>(sums_, left.At(turn * advance), ones.At(0));
    });
  }

  __device__ void Pin() { jcc::Pin(sums_); }

  __device__ void Write(float* totals, int count) const {
    __shared__ float rows[kGroups * kProductRows];
    const int thread = threadIdx.x;
    if (thread % 4 < 2)
      rows[thread / 32 * 16 + thread % 4 * 8 + thread % 32 / 4] = thread % 4 ? sums_[2] : sums_[0];
    SyncWarpgroups<kGroups>();
    if (thread >= count) return;
    float total = 0;
    for (int group = 0; group < kGroups; ++group) {
      for (int panel = 0; panel < panels_; ++panel)
        total += rows[group * kProductRows + panel * channels_ + thread];
    }
    totals[thread] = total;
  }

 private:
  static constexpr int kOnes = 8 * kTermsPerProduct;

  static __device__ T* Ones() {
    alignas(kOnes * sizeof(T)) __shared__ uint16_t ones[kOnes];
    return reinterpret_cast<T*>(ones);
  }

  int channels_, panels_, turns_;
  float sums_[4] = {};
};

}  // namespace jcc
