// wgrad: a block's job, and where its sums go. filter_loop.cuh makes them, and
// filter_merge.cuh adds up those of all blocks.
#pragma once

#include "kernels/halo/windows.cuh"

namespace jcc {

__device__ inline Image XOf(const FilterParams& p) {
  return {p.x_windows, p.x, p.schedule.x, p.x_indexing, p.schedule.shape.batch};
}

__device__ inline Image DyOf(const FilterParams& p) {
  return {p.dy_windows, p.dy, p.schedule.dy, p.dy_indexing, p.schedule.shape.batch};
}

__device__ inline float* OwnPart(const FilterParams& p) {
  return p.workspace + blockIdx.y * p.schedule.PartSize();
}

struct Job {
  TapRun across, down;
  int skipped_rows, depth_tap, first_in, first_out, group;
  bool sums_dy;  // One job does for each channel of dy.

  __device__ explicit Job(const FilterSchedule& s) {
    int rest = blockIdx.x;
    auto take = [&](int count) {
      const int digit = rest % count;
      rest /= count;
      return digit;
    };
    const int across_run = take(s.across.run_count), down_run = take(s.down.run_count);
    across = s.across.runs[across_run];
    down = s.down.runs[down_run];
    skipped_rows = s.skipped_rows[down_run];
    depth_tap = take(s.shape.axes[0].kernel);
    first_in = take(CeilDiv(s.shape.ins, s.x.channels)) * s.x.channels;
    first_out = take(CeilDiv(s.shape.outs, s.dy.channels)) * s.dy.channels;
    group = rest;
    sums_dy = across_run + down_run + depth_tap + first_in == 0;
  }

  __device__ Corner XCorner(const FilterSchedule& s, const Corner& tile) const {
    const WindowAxis& depth = s.shape.axes[0];
    return {tile.sample, tile.plane * depth.stride + depth_tap * depth.dilation - depth.before,
            (tile.row + skipped_rows) * s.x.strides[1] + down.origin,
            tile.column * s.x.strides[2] + across.origin, group * s.shape.ins + first_in};
  }

  // The rows of dy's window that lie above the tile's own.
  __device__ int RowsAbove(const FilterSchedule& s) const { return s.dy.rows - s.x.rows - skipped_rows; }

  __device__ Corner DyCorner(const FilterSchedule& s, const Corner& tile) const {
    return {tile.sample, tile.plane, tile.row - RowsAbove(s), tile.column, group * s.shape.outs + first_out};
  }

  __device__ int FirstOwnPixel(const FilterSchedule& s) const { return RowsAbove(s) * s.dy.columns; }
  __device__ int OutCount(const FilterSchedule& s) const {
    return min(s.dy.channels, s.shape.outs - first_out);
  }

  __device__ float* DySums(const FilterParams& p) const {
    return OwnPart(p) + p.schedule.Weights() + group * p.schedule.shape.outs + first_out;
  }
};

template <int kCount>
__device__ __forceinline__ void WriteProduct(const FilterParams& p, const Job& job, int product,
                                             const float (&sums)[kCount]) {
  const FilterSchedule& s = p.schedule;
  const int thread = threadIdx.x % kGroupThreads;
  const int in_shift = __ffs(s.x.channels) - 1, out_shift = __ffs(s.dy.channels) - 1;
  const int64_t tap_size = s.shape.ins * s.AllOuts(), row_size = s.shape.axes[2].kernel * tap_size;
  // A warp's 16 rows are of one tap, and so are each 16 columns.
  const int row = product * kProductRows + thread / 32 * 16 + thread % 32 / 4;
  const int across = row >> in_shift, in = job.first_in + (row & (s.x.channels - 1));
  if (across >= job.across.count) return;
  float* first = OwnPart(p) + (job.depth_tap * s.shape.axes[1].kernel + job.down.first_tap) * row_size +
                 (job.across.first_tap + across * s.across.step) * tap_size + in * s.AllOuts() +
                 job.group * s.shape.outs + job.first_out + thread % 4 * 2;
  const int64_t down_stride = s.down.step * row_size;
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 16) {
    const int down = s.down.longest - 1 - (column >> out_shift), out = column & (s.dy.channels - 1);
    float* square = first + down * down_stride + out;
    const int outs_left =
        Within(down, job.down.count) ? s.shape.outs - job.first_out - out - thread % 4 * 2 : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2 * 8, further = i / 2 * 8;
      const Pack<float, 2> pair{{sums[column / 2 + 2 * i], sums[column / 2 + 2 * i + 1]}};
      if ((in + lower < s.shape.ins) & (further < outs_left))
        pair.Store(square + lower * s.AllOuts() + further);
    }
  }
}

}  // namespace jcc
