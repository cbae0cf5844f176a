// Windows of an image in shared memory: where they start, and in which stage they are.
#pragma once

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

}  // namespace jcc
