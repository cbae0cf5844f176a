// The norm and the activation before a convolution, applied to a window in shared memory.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/halo/windows.cuh"

namespace jcc {

template <typename T>
using WindowPiece = Pack<T, kPieceChannels>;

template <typename T, typename Function>
__device__ WindowPiece<T> Activated(Function activation, const WindowPiece<T>& x) {
  float y[kPieceChannels];
#pragma unroll
  for (int k = 0; k < kPieceChannels; ++k) y[k] = activation.Value(x[k]);
  return WindowPiece<T>::Round(y);
}

// The rectifiers need no float32, so they take two channels with each instruction.
template <typename T>
__device__ WindowPiece<T> Activated(Relu<float>, const WindowPiece<T>& x) {
  return x.MapPairs([](HalfPair<T> pair) { return __hmax2_nan(pair, HalfPair<T>{}); });
}

// The slope is rounded to the half type, as jax.nn.leaky_relu rounds it.
template <typename T>
__device__ WindowPiece<T> Activated(LeakyRelu<float> activation, const WindowPiece<T>& x) {
  const HalfPair<T> slope{T(activation.alpha), T(activation.alpha)};
  return x.MapPairs([&](HalfPair<T> pair) {
    return __hfma2(__hmin2(pair, HalfPair<T>{}), slope, __hmax2_nan(pair, HalfPair<T>{}));
  });
}

// A branch would keep the compiler from interleaving the work on several pieces.
__device__ inline void StoreSharedIf(bool condition, void* place, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                   int{condition}),
               "r"(SharedAddress(place)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// A warpgroup covers a window 2048 bytes at a time, so each thread meets the same channels in every pixel.
class WindowWalk {
 public:
  __device__ explicit WindowWalk(const Window& window) : offset_(threadIdx.x % kGroupThreads * kPieceBytes) {
    const int count = (window.Bytes() - offset_ + kStrideBytes - 1) / kStrideBytes;
    taken_ = (uint64_t{1} << count) - 1;
  }

  __device__ int Channel(const Window& window) const {
    return (Swizzled(offset_, window.PixelBytes()) & (window.PixelBytes() - 1)) / 2;
  }

  __device__ void LeaveOutAll() { taken_ = 0; }

  __device__ void LeaveOutPadding(const Window& window, const Divisor& columns, const Corner& corner) {
    auto is_inside = [&](int row, int column) {
      return Within(corner.row + row * window.strides[1], window.image[1]) &
             Within(corner.column + column * window.strides[2], window.image[2]);
    };
    if (is_inside(0, 0) & is_inside(window.rows - 1, window.columns - 1)) return;
    const int shift = __ffs(window.PixelBytes()) - 1;
#pragma unroll 2
    for (int i = 0; i * kStrideBytes < window.Bytes(); ++i) {
      uint32_t row = (offset_ + i * kStrideBytes) >> shift;
      const int column = columns.Take(row);
      if (!is_inside(row, column)) taken_ &= ~(1u << i);
    }
  }

  // Products keep shared memory busy, so several loads wait together.
  template <typename T, int kInFlight, typename Change>
  __device__ __forceinline__ void Replace(uint8_t* window, Change change) const {
    constexpr int kStride = kStrideBytes / sizeof(T);
    T* place = reinterpret_cast<T*>(window + offset_);
#pragma unroll 1
    for (uint32_t taken = taken_; taken; taken >>= kInFlight, place += kInFlight * kStride) {
      WindowPiece<T> pieces[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u)
        pieces[u] = WindowPiece<T>::LoadOrZero(taken >> u & 1, place + u * kStride);
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        // So few gain less from being interleaved than from skipping one.
        if (kInFlight <= 2 && !(taken >> u & 1)) continue;
        StoreSharedIf(taken >> u & 1, place + u * kStride, change(pieces[u]).words);
      }
    }
  }

 private:
  static constexpr int kStrideBytes = kGroupThreads * kPieceBytes;
  static_assert(kMostWindowBytes <= 32 * kStrideBytes);

  int offset_;
  uint32_t taken_;  // A bit for each of this thread's pieces.
};

// One warpgroup awaits a window and applies the prologue to it in place. The padding stays zero.
template <typename T, int kInFlight>
__device__ __forceinline__ void ApplyPrologue(const Prologue& prologue, const Window& window,
                                              const Divisor& columns, int batch, const Corner& corner,
                                              uint8_t* memory, Arrival& arrival, int use) {
  WindowWalk walk(window);
  if (!prologue.vectors) {
    arrival.Wait(use);
    WithCommon(prologue.activation, [&](auto activation) {
      walk.Replace<T, 2 * kInFlight>(memory,
                                     [&](const WindowPiece<T>& x) { return Activated(activation, x); });
    });
    PublishShared();
    return;
  }
  const int channel = corner.channel + walk.Channel(window);
  const bool is_real = channel < window.image_channels && Within(corner.plane, window.image[0]);
  // A half type has lost far more of a large mean than folding the center into the shift does.
  const int64_t row_size = int64_t{prologue.per_sample ? batch : 1} * window.image_channels;
  const float* vectors = prologue.vectors +
                         int64_t{prologue.per_sample ? corner.sample : 0} * window.image_channels +
                         (is_real ? channel : 0);
  float gain[kPieceChannels], shift[kPieceChannels];
#pragma unroll
  for (int first = 0; first < kPieceChannels; first += 4) {
    auto load = [&](int row) {
      return __ldg(reinterpret_cast<const float4*>(vectors + row * row_size + first));
    };
    const float4 centers = load(kCenter), gains = load(kGain), shifts = load(kShift);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      gain[first + k] = (&gains.x)[k];
      shift[first + k] = fmaf(-(&centers.x)[k], gain[first + k], (&shifts.x)[k]);
    }
  }
  walk.LeaveOutPadding(window, columns, corner);
  if (!is_real) walk.LeaveOutAll();
  arrival.Wait(use);
  WithCommon(prologue.activation, [&](auto activation) {
    walk.Replace<T, kInFlight>(memory, [&](const WindowPiece<T>& x) {
      float y[kPieceChannels];
#pragma unroll
      for (int k = 0; k < kPieceChannels; ++k) y[k] = activation.Value(fmaf(x[k], gain[k], shift[k]));
      return WindowPiece<T>::Round(y);
    });
  });
  PublishShared();
}

}  // namespace jcc
