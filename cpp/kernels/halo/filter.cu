// wgrad. One warpgroup fetches tiles of x and dy and applies the prologue. The others keep the job's
// sums in registers through all of the block's tiles. The blocks' sums are then merged in a fixed order.
#include "kernels/halo/channel_sums.cuh"
#include "kernels/halo/halo.h"
#include "kernels/halo/prologue.cuh"

namespace jcc {
namespace {

constexpr int kAddingGroups = FilterSchedule::kAddingGroups;

struct Params {
  CUtensorMap x_windows, dy_windows;
  HaloFilterArgs args;
  Divisor x_columns;
  FilterSchedule schedule;
};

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
};

struct Ring {
  Arrival fetched[kMostStages], prepared[kMostStages], used[kMostStages];
};

__device__ float* OwnPart(const Params& p) { return p.args.workspace + blockIdx.y * p.schedule.PartSize(); }

template <typename T>
__device__ void Supply(const Params& p, const Job& job, Ring& ring, int tiles) {
  const FilterSchedule& s = p.schedule;
  uint8_t* memory = AlignedSharedMemory();
  const bool fetches = WarpInGroup() == 0;
  int next_tile = blockIdx.y;
  Stage next;
  auto fetch = [&] {
    if (!fetches || next_tile >= tiles) return;
    const Corner tile = CornerOf(s.tiles, next_tile);
    Arrival& arrival = ring.fetched[next.index];
    uint8_t* x = memory + next.index * s.StageBytes();
    ring.used[next.index].Wait(next.use - 1);
    if (IsElected()) {
      arrival.Expect(s.x.Bytes() + s.dy.Bytes());
      arrival.Fetch(x, p.x_windows, job.XCorner(s, tile));
      arrival.Fetch(x + s.x.Room(), p.dy_windows, job.DyCorner(s, tile));
    }
    next_tile += gridDim.y;
    next.Advance(s.stages);
  };
  for (int i = 1; i < s.stages; ++i) fetch();

  Stage stage;
  for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y, stage.Advance(s.stages)) {
    if (p.args.prologue.Acts()) {
      ApplyPrologue<T, 4>(p.args.prologue, s.x, p.x_columns, s.shape.batch,
                          job.XCorner(s, CornerOf(s.tiles, tile)), memory + stage.index * s.StageBytes(),
                          ring.fetched[stage.index], stage.use);
      ring.prepared[stage.index].Arrive();
    }
    fetch();
  }
}

template <int kCount>
__device__ __forceinline__ void WriteProduct(const Params& p, const Job& job, int product,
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
    const int outs_left = Within(down, job.down.count) ? s.shape.outs - job.first_out - out : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lower = i % 2 * 8, further = i / 2 * 8;
      const Pack<float, 2> pair{{sums[column / 2 + 2 * i], sums[column / 2 + 2 * i + 1]}};
      if ((in + lower < s.shape.ins) & (further < outs_left))
        pair.Store(square + lower * s.AllOuts() + further);
    }
  }
}

template <typename T, int kColumns>
__device__ void Accumulate(const Params& p, const Job& job, Ring& ring, int tiles, int group) {
  constexpr int kProducts = FilterSchedule::ProductsPerGroup(kColumns);
  const FilterSchedule& s = p.schedule;
  const uint8_t* memory = AlignedSharedMemory();
  const int products = CeilDiv(job.across.count * s.x.channels, kProductRows);
  // A product's 16 pixels are two rows of a tile, or else adjacent ones of a line.
  const int x_half = s.x.rows == 1 ? 8 : s.x.columns, turns = s.x.rows * s.dy.columns / kTermsPerProduct;
  const int x_advance = 2 * x_half * s.x.channels / kPieceChannels;
  const int dy_advance = kTermsPerProduct * s.dy.channels / kPieceChannels;
  const int product_advance = kProductRows / kPieceChannels * s.across.spacing;
  float sums[kProducts][kColumns / 2] = {};
  const bool sums_dy = p.args.dy_sums && job.sums_dy;
  ChannelSums<T, kAddingGroups> dy_sums(s.dy, s.x.rows * s.dy.columns);
  const int own_dy = s.x.Room() + job.RowsAbove(s) * s.dy.columns * s.dy.PixelBytes();
  Arrival* ready = p.args.prologue.Acts() ? ring.prepared : ring.fetched;
  Stage stage;
  for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y, stage.Advance(s.stages)) {
    const uint8_t* x = memory + stage.index * s.StageBytes();
    const Operand left = Operand(s.x.PixelBytes(), x_half, s.across.spacing).In(x);
    const Operand right = Operand(s.dy.PixelBytes(), 8, s.down.spacing * s.dy.columns).In(x + s.x.Room());
    ready[stage.index].Wait(stage.use);
    Pin(sums);
    dy_sums.Pin();
    if (sums_dy) dy_sums.Add(x + own_dy, group);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int product = i * kAddingGroups + group;
      ForEachProduct<4>(0, product < products ? turns : 0, [&](int turn) {
        MultiplyAdd<T, true, true>(sums[i], left.At(product * product_advance + turn * x_advance),
                                   right.At(turn * dy_advance));
      });
    }
    AwaitProducts<0>();
    dy_sums.Pin();
    Pin(sums);
    ring.used[stage.index].Arrive();
  }
#pragma unroll
  for (int i = 0; i < kProducts; ++i) WriteProduct(p, job, i * kAddingGroups + group, sums[i]);
  if (!sums_dy) return;
  dy_sums.Write(OwnPart(p) + s.Weights() + job.group * s.shape.outs + job.first_out,
                min(s.dy.channels, s.shape.outs - job.first_out));
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kHaloThreads, 1) HaloFilterKernel(const __grid_constant__ Params p) {
  __shared__ Ring ring;
  if (threadIdx.x < kMostStages) {
    ring.fetched[threadIdx.x].Initialise();
    ring.prepared[threadIdx.x].Initialise(kGroupThreads / 32);
    ring.used[threadIdx.x].Initialise(kAddingGroups * kGroupThreads / 32);
  }
  ChannelSums<T, kAddingGroups>::Prepare();
  PublishShared();
  __syncthreads();
  const Job job(p.schedule);
  const int group = Warpgroup(), tiles = p.schedule.shape.batch * p.schedule.tiles.PerSample();
  if (group == kAddingGroups) {
    Supply<T>(p, job, ring, tiles);
  } else {
    Accumulate<T, kColumns>(p, job, ring, tiles, group);
  }
}

template <typename T, int kColumns = FilterSchedule::kMostColumns>
cudaError_t Launch(cudaStream_t stream, const Params& p) {
  const FilterSchedule& s = p.schedule;
  if constexpr (kColumns > 32) {
    if (s.columns < kColumns) return Launch<T, kColumns - 32>(stream, p);
  }
  // The taps of an operand overlap, but compute-sanitizer wants room for them as if they did not.
  constexpr int kOperandBytes = std::max(kColumns, kProductRows) * kTermsPerProduct * sizeof(T);
  const int bytes =
      std::min(kHaloSharedBytes, s.stages * s.StageBytes() + std::max(s.overhang, kOperandBytes));
  return LaunchWithShared(HaloFilterKernel<T, kColumns>, dim3(s.jobs, s.blocks), kHaloThreads, bytes,
                          kHaloSharedBytes, stream, p);
}

}  // namespace

cudaError_t HaloFilterGradient(cudaStream_t stream, const FilterSchedule& s, const HaloFilterArgs& args) {
  Params p{{}, {}, args, Divisor(s.x.columns), s};
  if (const cudaError_t error = MapWindows(p.x_windows, args.x, s.shape.batch, s.x)) return error;
  if (const cudaError_t error = MapWindows(p.dy_windows, args.dy, s.shape.batch, s.dy)) return error;
  const cudaError_t error =
      ForHalfType(s.shape.type, [&](auto element) { return Launch<decltype(element)>(stream, p); });
  return error ? error : MergeFilterParts(stream, s, args);
}

}  // namespace jcc
