// wgrad. One warpgroup fetches tiles of x and dy, applies the prologue and sums dy. The others keep the job's
// sums in registers through all of the block's tiles. The blocks' sums are then merged in a fixed order.
#include "kernels/common/reduce.cuh"
#include "kernels/halo/halo.h"
#include "kernels/halo/windows.cuh"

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

template <typename T>
__device__ void AddTile(const FilterSchedule& s, const Job& job, uint8_t* dy, float (&sums)[kPieceChannels]) {
  const int first = job.RowsAbove(s) * s.dy.columns, pixels = s.x.rows * s.dy.columns;
  WindowWalk(s.dy).ForEach<T, 4>(dy, first + pixels, [&](int pixel, const auto& piece, T*) {
    if (pixel < first) return;
#pragma unroll
    for (int k = 0; k < kPieceChannels; ++k) sums[k] += piece[k];
  });
}

// The ring's memory must be free.
__device__ void WriteDySums(const Params& p, const Job& job, const float (&sums)[kPieceChannels]) {
  const FilterSchedule& s = p.schedule;
  float* of_pixels = reinterpret_cast<float*>(AlignedSharedMemory());
  const WindowWalk walk(s.dy);
#pragma unroll
  for (int k = 0; k < kPieceChannels; ++k)
    of_pixels[walk.first_pixel * s.dy.channels + walk.channel + k] = sums[k];
  SyncWarpgroup(kAddingGroups);
  const int channel = threadIdx.x % kGroupThreads;
  if (channel >= min(s.dy.channels, s.shape.outs - job.first_out)) return;
  float total = 0;
  for (int pixel = 0; pixel < walk.pixels_per_stride; ++pixel)
    total += of_pixels[pixel * s.dy.channels + channel];
  float* part = p.args.workspace + s.Weights() * gridDim.y + int64_t{s.AllOuts()} * blockIdx.y;
  part[job.group * s.shape.outs + job.first_out + channel] = total;
}

template <typename T>
__device__ void Supply(const Params& p, const Job& job, Ring& ring, int tiles) {
  const FilterSchedule& s = p.schedule;
  uint8_t* memory = AlignedSharedMemory();
  const bool sums_dy = p.args.dy_sums && job.sums_dy, fetches = threadIdx.x % kGroupThreads == 0;
  int next_tile = blockIdx.y;
  Stage next;
  auto fetch = [&] {
    if (fetches && next_tile < tiles) {
      const Corner tile = CornerOf(s.tiles, next_tile);
      Arrival& arrival = ring.fetched[next.index];
      uint8_t* x = memory + next.index * s.StageBytes();
      ring.used[next.index].Wait(next.use - 1);
      arrival.Expect(s.x.Bytes() + s.dy.Bytes());
      arrival.Fetch(x, p.x_windows, job.XCorner(s, tile));
      arrival.Fetch(x + s.x.Room(), p.dy_windows, job.DyCorner(s, tile));
    }
    __syncwarp();
    next_tile += gridDim.y;
    next.Advance(s.stages);
  };
  for (int i = 1; i < s.stages; ++i) fetch();

  float sums[kPieceChannels] = {};
  Stage stage, last;
  for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y, last = stage, stage.Advance(s.stages)) {
    uint8_t* x = memory + stage.index * s.StageBytes();
    if (p.args.prologue.Acts()) {
      ApplyPrologue<T, 4>(p.args.prologue, s.x, p.x_columns, s.shape.batch,
                          job.XCorner(s, CornerOf(s.tiles, tile)), x, ring.fetched[stage.index], stage.use);
    } else {
      ring.fetched[stage.index].Wait(stage.use);
    }
    if (sums_dy) AddTile<T>(s, job, x + s.x.Room(), sums);
    ring.prepared[stage.index].Arrive();
    fetch();
  }
  if (!sums_dy) return;
  ring.used[last.index].Wait(last.use);
  SyncWarpgroup(kAddingGroups);  // The wait implies this, but only by way of the other warpgroups.
  WriteDySums(p, job, sums);
}

template <int kCount>
__device__ __forceinline__ void WriteProduct(const Params& p, const Job& job, int product,
                                             const float (&sums)[kCount]) {
  const FilterSchedule& s = p.schedule;
  const int thread = threadIdx.x % kGroupThreads, out_shift = __ffs(s.dy.channels) - 1;
  const int64_t tap_size = s.shape.ins * s.AllOuts(), row_size = s.shape.axes[2].kernel * tap_size;
  float* part = p.args.workspace + blockIdx.y * s.Weights() + job.group * s.shape.outs +
                (job.depth_tap * s.shape.axes[1].kernel + job.down.first_tap) * row_size;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = product * kProductRows + thread / 32 * 16 + half * 8 + thread % 32 / 4;
    const int across = row / s.x.channels, in = job.first_in + row % s.x.channels;
    if (across >= job.across.count || in >= s.shape.ins) continue;
    float* line = part + (job.across.first_tap + across * s.across.step) * tap_size + in * s.AllOuts();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int down = s.down.longest - 1 - (2 * i >> out_shift);
      const int out = job.first_out + (2 * i & (s.dy.channels - 1)) + thread % 4 * 2;
      if (!Within(down, job.down.count) || out >= s.shape.outs) continue;
      Pack<float, 2>{{sums[i + 2 * half], sums[i + 2 * half + 1]}}.Store(line +
                                                                         down * s.down.step * row_size + out);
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
  Stage stage;
  for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y, stage.Advance(s.stages)) {
    const uint8_t* x = memory + stage.index * s.StageBytes();
    const Operand left(x, s.x.PixelBytes(), x_half, s.across.spacing);
    const Operand right(x + s.x.Room(), s.dy.PixelBytes(), 8, s.down.spacing * s.dy.columns);
    ring.prepared[stage.index].Wait(stage.use);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) Pin(sums[i]);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int product = i * kAddingGroups + group;
      ForEachProduct(0, product < products ? turns : 0, [&](int turn) {
        MultiplyAdd<T, true, true>(sums[i], left.At(product * product_advance + turn * x_advance),
                                   right.At(turn * dy_advance));
      });
    }
    EndProducts();
    AwaitProducts<0>();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) Pin(sums[i]);
    ring.used[stage.index].Arrive();
  }
#pragma unroll
  for (int i = 0; i < kProducts; ++i) WriteProduct(p, job, i * kAddingGroups + group, sums[i]);
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kHaloThreads, 1) HaloFilterKernel(const __grid_constant__ Params p) {
  __shared__ Ring ring;
  if (threadIdx.x < kMostStages) {
    ring.fetched[threadIdx.x].Initialise();
    ring.prepared[threadIdx.x].Initialise(kGroupThreads / 32);
    ring.used[threadIdx.x].Initialise(kAddingGroups * kGroupThreads / 32);
    PublishShared();
  }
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
  return ForHalfType(s.shape.type, [&](auto element) {
    using T = decltype(element);
    using Sum = Sums<float, 1>;
    if (const cudaError_t error = Launch<T>(stream, p)) return error;
    (args.wide ? MergeParts<Sum> : MergeParts<Sum, T>)(stream, args.workspace, s.blocks, s.Weights(),
                                                       args.dw);
    if (args.dy_sums) {
      MergeParts<Sum>(stream, args.workspace + s.Weights() * s.blocks, s.blocks, s.AllOuts(), args.dy_sums);
    }
    return cudaGetLastError();
  });
}

}  // namespace jcc
