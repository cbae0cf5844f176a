// How a norm's work is shared among blocks.
#include <numeric>

#include "kernels/norm/rows.cuh"

namespace jcc {
namespace {

constexpr int kLeastLanes = 4, kMostLanes = 32;
constexpr int64_t kCachedBytes = 16 << 20;
constexpr double kFullEnough = 0.85;

// How many pixels make a row of whole wide accesses, if that divides the pixels.
int PixelsPerRow(int64_t pixels, int64_t channels, int itemsize) {
  const int wide = kNormAccessBytes / itemsize, needed = wide / std::gcd<int64_t>(wide, channels);
  return pixels % needed ? 1 : needed;
}

}  // namespace

void DivideNorm(NormArgs& args, int64_t pixels, bool masked, int cores) {
  const int itemsize = ItemSize(args.type);
  // A thread's columns share one value of the mask.
  const int pixels_per_row = masked ? 1 : PixelsPerRow(pixels, args.channels, itemsize);
  const int access_bytes = masked && !args.mask_per_row ? itemsize : kNormAccessBytes;
  args.rows = pixels / pixels_per_row;
  args.columns = args.channels * pixels_per_row;
  Tiling& tiling = args.tiling = Tiling::Across(args.columns, itemsize, access_bytes, kMostLanes);

  const int64_t resident = int64_t{cores} * kResidentBlocks;
  // A small batch is mostly launches. If narrow blocks of whole samples fill the GPU, no merge is needed.
  if (args.samples * pixels * args.channels * itemsize <= kCachedBytes) {
    for (Tiling narrow = tiling; narrow.lanes >= kLeastLanes; narrow.lanes /= 2) {
      if (narrow.BlocksAcross(args.columns) * args.samples >= cores) {
        tiling = narrow;
        return;
      }
    }
  }
  const int64_t tiles = CeilDiv(args.rows, tiling.BlockRows() * kRowsInFlight);
  tiling.blocks = std::min<int64_t>(tiles, tiling.BlocksDown(args.columns, resident / args.samples));
  // Whole samples seldom fill one wave, so they are cut finer until the last wave is nearly full.
  auto fullness = [&] {
    const int64_t total = tiling.BlocksAcross(args.columns) * args.samples * tiling.blocks;
    return 1.0 * total / (CeilDiv(total, resident) * resident);
  };
  while (args.samples > 1 && tiling.blocks < tiles && fullness() < kFullEnough) ++tiling.blocks;
}

}  // namespace jcc
