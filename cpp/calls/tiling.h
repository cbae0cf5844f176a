// How the threads of a kernel that waits for memory cover its work, and how their sums are merged.
#pragma once

#include <algorithm>

#include "calls/instance.h"
#include "kernels/common/basics.h"

namespace jcc {

constexpr int kMostBlocks = 65535;   // Along a grid's second or third dimension.
constexpr int kStreamingWaves = 32;  // Without a reduction, many short blocks balance the SMs best.

// How threads cover a matrix whose columns are channels. A block is `lanes` threads wide, each with `width`
// adjacent columns; its other threads, and `blocks` blocks, share the rows.
struct Tiling {
  int width;
  int lanes;
  int blocks;

  // Wide accesses if the columns allow them, and whole sectors with the fewest idle threads.
  static Tiling Across(int64_t columns, int itemsize, int access_bytes, int most_lanes) {
    constexpr int kSectorBytes = 32;
    const int wide = access_bytes / itemsize, width = columns % wide ? 1 : wide;
    const int64_t vectors = columns / width;
    if (vectors <= most_lanes) return {width, static_cast<int>(vectors), 1};
    auto busy = [&](int lanes) { return 1.0 * vectors / CeilDiv(vectors, lanes) * (kBlockThreads / lanes); };
    int best = most_lanes;
    for (int lanes = most_lanes - 1; lanes > most_lanes / 3; --lanes) {
      if (lanes * width * itemsize % kSectorBytes == 0 && busy(lanes) > busy(best)) best = lanes;
    }
    return {width, best, 1};
  }

  int BlockRows() const { return kBlockThreads / lanes; }
  int64_t BlocksAcross(int64_t columns) const { return CeilDiv(columns / width, lanes); }

  // The blocks along the rows that make about `total` in all.
  int BlocksDown(int64_t columns, int64_t total) const {
    return std::clamp<int64_t>(total / BlocksAcross(columns), 1, kMostBlocks);
  }

  Extent Block() const { return {lanes, BlockRows()}; }
  Extent Grid(int64_t columns, int samples = 1) const { return {BlocksAcross(columns), blocks, samples}; }
};

// What a reduction keeps for each column.
struct Reduced {
  Argument state;
  int fields;

  static Reduced Moments(DType type) { return {Apply("Moments", {AccumulatorType(type)}), kMomentFields}; }
  static Reduced Sums(DType type, int count) {
    return {Apply("Sums", {AccumulatorType(type), count}), count};
  }
};

inline Launches Before(Launch first, Launches others) {
  others.insert(others.begin(), std::move(first));
  return others;
}

inline Launches Joined(Launches first, const Launches& others) {
  first.insert(first.end(), others.begin(), others.end());
  return first;
}

inline Launch MergeParts(const Reduced& reduced, DType result_type, const MergeArgs& args) {
  constexpr int kPartsPerThread = 4, kLeastLanes = 8, kLeastThreads = 128;
  int rows = 1;
  while (rows * kPartsPerThread < args.parts && rows * kLeastLanes < kMergeThreads) rows *= 2;
  const int lanes = std::max(kLeastLanes, kLeastThreads / rows);
  return {Instance("common/reduce.cuh", "MergePartsKernel", {reduced.state, result_type}),
          {CeilDiv(args.columns, lanes)},
          {lanes, rows},
          args};
}

}  // namespace jcc
