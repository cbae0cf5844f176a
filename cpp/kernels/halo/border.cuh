// Circular, reflected and edge padding. A window is fetched with zeros, and then gets its border's pixels.
#pragma once

#include "kernels/halo/prologue.cuh"

namespace jcc {

// A prologue that first fills the border in. Each thread fills the pieces that it goes on to change, so it
// need not wait for the others.
template <typename Prologue>
struct Bordered : Prologue {
  static constexpr bool kActs = true, kHasBorder = true;

  template <typename T, bool kHasSamples>
  static __device__ __forceinline__ void FillBorder(const Image& image, const Corner& corner,
                                                    uint8_t* memory) {
    constexpr int kInFlight = 4, kChannels = kPieceBytes / sizeof(T);
    using Piece = Pack<T, kChannels>;
    const Window& window = image.window;
    const int last_row = corner.row + (window.rows - 1) * window.strides[1],
              last_column = corner.column + (window.columns - 1) * window.strides[2];
    if (min(corner.row, corner.column) >= 0 && last_row < window.image[1] && last_column < window.image[2])
      return;
    const int thread = threadIdx.x % kGroupThreads, shift = __ffs(window.channels / kChannels) - 1;
    const int own = sizeof(T) == kOperandBytes
                        ? Swizzled(thread * kPieceBytes, window.PixelBytes()) / kPieceBytes
                        : thread;
    const int channel = corner.channel + (own * kChannels & (window.channels - 1));
    if (channel >= window.image_channels || !Within(corner.plane, window.image[0])) return;
#pragma unroll 1
    for (int first = thread; first >> shift < image.indexing.pixels; first += kInFlight * kGroupThreads) {
      Piece pieces[kInFlight];
      int sources[kInFlight];
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        sources[u] = SourceOfBorder<kHasSamples>(image, corner, (first + u * kGroupThreads) >> shift);
        pieces[u] =
            Piece::LoadOrZero(sources[u] >= 0, static_cast<const T*>(image.data) +
                                                   int64_t{sources[u]} * window.image_channels + channel);
      }
#pragma unroll
      for (int u = 0; u < kInFlight; ++u) {
        if (sources[u] >= 0) reinterpret_cast<Piece*>(memory)[first + u * kGroupThreads] = pieces[u];
      }
    }
  }

  template <typename T, int kInFlight, bool kHasSamples = false, typename Await>
  static __device__ __forceinline__ void Apply(const PrologueArgs& prologue, const Image& image,
                                               const Corner& corner, uint8_t* memory, Await await) {
    await();
    FillBorder<T, kHasSamples>(image, corner, memory);
    if constexpr (Prologue::kActs)
      Prologue::template Apply<T, kInFlight, kHasSamples>(prologue, image, corner, memory, [] {});
  }

 private:
  // The pixel of the whole batch that a pixel of the window is a copy of, or -1.
  template <bool kHasSamples>
  static __device__ int SourceOfBorder(const Image& image, const Corner& corner, int pixel) {
    const Window& window = image.window;
    uint32_t rest = pixel;
    const int column = corner.column + image.indexing.columns.Take(rest) * window.strides[2];
    const int row = corner.row + (kHasSamples ? image.indexing.rows.Take(rest) : rest) * window.strides[1];
    const int sample = corner.sample + (kHasSamples ? rest : 0);
    const int source_row = window.Source(1, row), source_column = window.Source(2, column);
    const bool is_copy = (pixel < image.indexing.pixels) & (sample < image.batch) &
                         ((source_row != row) | (source_column != column)) &
                         Within(source_row, window.image[1]) & Within(source_column, window.image[2]);
    const uint32_t index =
        (uint32_t(sample * window.image[0] + corner.plane) * window.image[1] + source_row) * window.image[2] +
        source_column;
    return is_copy ? static_cast<int>(index) : -1;
  }
};

}  // namespace jcc
