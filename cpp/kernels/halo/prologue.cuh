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
struct WindowWalk {
  static constexpr int kStrideBytes = kGroupThreads * kPieceBytes;
  int offset, channel, first_pixel, pixels_per_stride, pixels;

  __device__ explicit WindowWalk(const Window& window)
      : offset(threadIdx.x % kGroupThreads * kPieceBytes), pixels(window.rows * window.columns) {
    const int bytes = window.PixelBytes(), shift = __ffs(bytes) - 1;
    channel = (Swizzled(offset, bytes) & (bytes - 1)) / 2;
    first_pixel = offset >> shift;
    pixels_per_stride = kStrideBytes >> shift;
  }

  // Changes the pieces of the pixels that `takes` accepts. Products keep shared memory busy, so several loads
  // wait together.
  template <typename T, int kInFlight, typename Takes, typename Change>
  __device__ __forceinline__ void Replace(uint8_t* window, Takes takes, Change change) const {
    constexpr int kStride = kStrideBytes / sizeof(T);
    T* place = reinterpret_cast<T*>(window + offset);
#pragma unroll 1
    for (int first = first_pixel; first < pixels; first += kInFlight * pixels_per_stride) {
      WindowPiece<T> pieces[kInFlight];
      bool is_taken[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        const int pixel = first + u * pixels_per_stride;
        is_taken[u] = (pixel < pixels) & takes(pixel);
        pieces[u] = WindowPiece<T>::LoadOrZero(is_taken[u], place + u * kStride);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        // Two pieces gain less from being interleaved than from skipping one.
        if (kInFlight <= 2 && !is_taken[u]) continue;
        StoreSharedIf(is_taken[u], place + u * kStride, change(pieces[u]).words);
      }
      place += kInFlight * kStride;
    }
  }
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
      walk.Replace<T, 2 * kInFlight>(
          memory, [](int) { return true; },
          [&](const WindowPiece<T>& x) { return Activated(activation, x); });
    });
    PublishShared();
    return;
  }
  const int channel = corner.channel + walk.channel;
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
  auto is_inside = [&](uint32_t row) {
    const int column = columns.Take(row);
    return Within(corner.row + row * window.strides[1], window.image[1]) &
           Within(corner.column + column * window.strides[2], window.image[2]);
  };
  if (!is_real) walk.pixels = 0;
  arrival.Wait(use);
  WithCommon(prologue.activation, [&](auto activation) {
    walk.Replace<T, kInFlight>(memory, is_inside, [&](const WindowPiece<T>& x) {
      float y[kPieceChannels];
#pragma unroll
      for (int k = 0; k < kPieceChannels; ++k) y[k] = activation.Value(fmaf(x[k], gain[k], shift[k]));
      return WindowPiece<T>::Round(y);
    });
  });
  PublishShared();
}

}  // namespace jcc
