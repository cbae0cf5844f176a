// The tensor cores of sm90, and a matrix product of bfloat16 on them. Sums are float32.
#pragma once

#include "kernels/common/launch.h"

namespace jcc {

constexpr int kHopperArchitecture = 90;
constexpr int kHopperChannelMultiple = 8;  // Bulk copies need rows of whole 16-byte pieces.
constexpr int kGroupThreads = 128, kTermsPerProduct = 16;

// The swizzle follows absolute addresses and repeats after so many bytes, so tiles are aligned to it.
constexpr int kSwizzlePeriod = 1024;

constexpr int kProductTileRows = 128;

struct ProductArgs {
  struct Side {
    const void* data;  // (rows, width)
    int width;
  };
  static constexpr int kMostSides = 3;

  int rows, columns;
  int tile_columns;        // 64, 128 or 256.
  Side sides[kMostSides];  // The unused have a width of 0.
  const void* matrix;      // (the sum of the widths, columns)
  const float* scale;      // Optional, as are the next two.
  const float* shift;
  const void* residual;
  Activation activation;
  void* out;

  // Only for the backward product.
  const void* source;  // With `shift` added, the activation's input.
  float* totals;
  float* workspace;  // (RowTiles, columns)

  int RowTiles() const { return CeilDiv(rows, kProductTileRows); }
};

// out = activation(concatenate(sides) @ matrix * scale + shift + residual), rounded once.
cudaError_t HopperProduct(cudaStream_t stream, const ProductArgs& args);

// out = the activation's slope * (concatenate(sides) @ matrix.T + residual), and totals = its columns' sums.
// It has one size of tile.
cudaError_t HopperProductBackward(cudaStream_t stream, const ProductArgs& args);

}  // namespace jcc
