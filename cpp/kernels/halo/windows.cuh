// Windows of an image in shared memory: where they start, in which stage they are, and their prologue.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/halo/schedules.h"
#include "kernels/hopper/wgmma.cuh"

namespace jcc {

constexpr int kPieceBytes = 16, kPieceChannels = kHopperChannelMultiple;

inline cudaError_t MapWindows(CUtensorMap& map, const void* image, int batch, const Window& window) {
  return MapTiles(
      map, image, {window.image_channels, window.image[2], window.image[1], window.image[0], batch},
      {window.channels, window.columns, window.rows, 1, 1}, {1, window.strides[2], window.strides[1], 1, 1});
}

__device__ inline Corner CornerOf(const Boxes& boxes, uint32_t index) {
  Corner corner{};
  corner.column = boxes.along[2].Take(index) * boxes.size[2];
  corner.row = boxes.along[1].Take(index) * boxes.size[1];
  corner.plane = boxes.along[0].Take(index) * boxes.size[0];
  corner.sample = index;
  return corner;
}

// A place in a ring of buffers.
struct Stage {
  int index = 0, use = 0;

  __device__ void Advance(int stages) {
    if (++index < stages) return;
    index = 0;
    ++use;
  }
};

// A warpgroup covers a window 2048 bytes at a time, so each thread meets the same channels in every pixel.
struct WindowWalk {
  static constexpr int kStrideBytes = kGroupThreads * kPieceBytes;
  int offset, channel, first_pixel, pixels_per_stride;

  __device__ explicit WindowWalk(const Window& window) : offset(threadIdx.x % kGroupThreads * kPieceBytes) {
    const int bytes = window.PixelBytes(), shift = __ffs(bytes) - 1;
    channel = (Swizzled(offset, bytes) & (bytes - 1)) / 2;
    first_pixel = offset >> shift;
    pixels_per_stride = kStrideBytes >> shift;
  }

  // Calls use(pixel, piece, its place). Products keep shared memory busy, so several loads wait together.
  template <typename T, int kInFlight, typename Use>
  __device__ __forceinline__ void ForEach(uint8_t* window, int pixels, Use use) const {
    constexpr int kStride = kStrideBytes / sizeof(T);
    T* place = reinterpret_cast<T*>(window + offset);
#pragma unroll 1
    for (int pixel = first_pixel; pixel < pixels; pixel += kInFlight * pixels_per_stride) {
      Pack<T, kPieceChannels> pieces[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        pieces[u] = pieces[u].LoadOrZero(pixel + u * pixels_per_stride < pixels, place + u * kStride);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (pixel + u * pixels_per_stride >= pixels) break;
        use(pixel + u * pixels_per_stride, pieces[u], place + u * kStride);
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
  using Piece = Pack<T, kPieceChannels>;
  const WindowWalk walk(window);
  const int channel = corner.channel + walk.channel, pixels = window.rows * window.columns;
  if (!prologue.vectors) {
    arrival.Wait(use);
    WithCommon(prologue.activation, [&](auto activation) {
      walk.ForEach<T, 4>(memory, pixels, [&](int, const Piece& x, T* place) {
        float y[kPieceChannels];
#pragma unroll
        for (int k = 0; k < kPieceChannels; ++k) y[k] = activation.Value(x[k]);
        Piece::Round(y).Store(place);
      });
    });
    PublishShared();
    return;
  }
  const bool is_real = channel < window.image_channels && Within(corner.plane, window.image[0]);
  // A half type has lost far more of a large mean than folding the center into the shift does.
  float gain[kPieceChannels], shift[kPieceChannels];
#pragma unroll
  for (int k = 0; k < kPieceChannels; ++k) {
    auto of = [&](int row) {
      const int64_t line = prologue.per_sample ? row * batch + corner.sample : row;
      const float* vector = prologue.vectors + line * window.image_channels + (is_real ? channel : 0);
      return Pack<float, 4>::Load(vector + k / 4 * 4)[k % 4];
    };
    gain[k] = of(kGain);
    shift[k] = fmaf(-of(kCenter), gain[k], of(kShift));
  }
  arrival.Wait(use);
  WithCommon(prologue.activation, [&](auto activation) {
    walk.ForEach<T, kInFlight>(memory, is_real ? pixels : 0, [&](uint32_t row, const Piece& x, T* place) {
      const int column = columns.Take(row);
      const bool is_inside = Within(corner.row + row * window.strides[1], window.image[1]) &
                             Within(corner.column + column * window.strides[2], window.image[2]);
      float y[kPieceChannels];
#pragma unroll
      for (int k = 0; k < kPieceChannels; ++k) y[k] = activation.Value(fmaf(x[k], gain[k], shift[k]));
      (is_inside ? Piece::Round(y) : Piece{}).Store(place);
    });
  });
  PublishShared();
}

}  // namespace jcc
