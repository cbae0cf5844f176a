// The tensor cores of sm90, and its tensor memory accelerator (TMA), which copies whole tiles.
#pragma once

#include "kernels/common/basics.h"

namespace jcc {

constexpr int kGroupThreads = 128, kTermsPerProduct = 16;

// Whatever a kernel stores, the operands of its products have this size. A row of them is whole pieces.
constexpr int kOperandBytes = 2, kPieceBytes = 16, kPieceChannels = kPieceBytes / kOperandBytes;

// The swizzle follows absolute addresses and repeats after so many bytes, so tiles are aligned to it.
constexpr int kSwizzlePeriod = 1024;

// A swizzled tile. It may start at any row, and its groups of 8 rows may be any number of rows apart.
// If it has a row for each term, its columns go on in a further row, so many `rows_per_panel` later.
struct TileLayout {
  uint32_t place, layout;

  constexpr explicit TileLayout(int row_bytes, int rows_per_group = 8, int rows_per_panel = 0)
      : place(rows_per_panel * row_bytes / 16 << 16),
        layout(rows_per_group * row_bytes / 16 | (3u - row_bytes / 64) << 30) {}

  constexpr int RowBytes() const { return 256 >> (layout >> 30); }
  constexpr int GroupBytes() const { return (layout & 0xffff) * 16; }
  constexpr int PanelBytes() const { return (place >> 16) * 16; }
};

// The driver's description of an array's tiles. These come first in a kernel's parameters.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace jcc
