// Fetches windows without TMA: a whole warpgroup copies their pieces, and pads and swizzles them as TMA
// would.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/common/arrival.cuh"
#include "kernels/halo/windows.cuh"

namespace jcc {

constexpr bool kIsHopper = false;
constexpr int kFetchingThreads = kGroupThreads, kFetchArrivals = kGroupThreads;

__device__ inline bool Fetches(int) { return true; }
__device__ inline void SyncFetchers(int group) { SyncWarpgroup(group); }

template <typename T>
__device__ __forceinline__ void CopyWindow(Arrival&, uint8_t* place, const Image& image,
                                           const Corner& corner) {
  constexpr int kChannels = kPieceBytes / sizeof(T);
  const Window& window = image.window;
  const int thread = threadIdx.x % kGroupThreads, pieces = window.channels / kChannels,
            shift = __ffs(pieces) - 1;
  const int channel = corner.channel + (thread & (pieces - 1)) * kChannels;
  const bool is_real = channel < window.image_channels && Within(corner.plane, window.image[0]);
  const T* data = static_cast<const T*>(image.data);
  place +=
      sizeof(T) == kOperandBytes ? Swizzled(thread * kPieceBytes, window.PixelBytes()) : thread * kPieceBytes;
#pragma unroll 2
  for (int pixel = thread >> shift; pixel < image.indexing.pixels; pixel += kGroupThreads >> shift) {
    uint32_t rest = pixel;
    const int column = corner.column + image.indexing.columns.Take(rest) * window.strides[2];
    const int row = corner.row + image.indexing.rows.Take(rest) * window.strides[1],
              sample = corner.sample + rest;
    const bool exists =
        is_real & (sample < image.batch) & Within(row, window.image[1]) & Within(column, window.image[2]);
    const uint32_t index =
        (uint32_t(sample * window.image[0] + corner.plane) * window.image[1] + row) * window.image[2] +
        column;
    CopyPiece(place, data + (exists ? int64_t{index} * window.image_channels + channel : 0), exists);
    place += kGroupThreads * kPieceBytes;
  }
}

template <typename Copies>
__device__ __forceinline__ void Fetch(Arrival& arrival, int, Copies copies) {
  copies();
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(arrival.Address()) : "memory");
}

// For a thread that may end without having waited for its last fetch.
__device__ inline void EndFetching() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jcc
