// fprop and dgrad, with any epilogue. A block keeps its slice of the kernel in shared memory. Its warpgroups
// work on their own patches, so that one's epilogue overlaps the others' products.
//
// An epilogue is a class of a Share. It is made before the first patch and ended after the last, by all
// threads. For each patch it may `Prefetch` its `Images` while the products run, and must `Write` the sums.
#pragma once

#include "kernels/halo/prologue.cuh"
#include "kernels/halo/weights.cuh"

namespace jcc {

struct DataParams {
  CUtensorMap windows;
  HaloDataArgs args;
  // The compiler would work these out again for each step.
  Divisor window_columns;
  Operand left;
  int sheet_pieces;
  Runs runs;
  DataSchedule schedule;
};
static_assert(sizeof(DataParams) <= 4096, "Older drivers take no more.");

// Of the window of a step, for a patch that has moved down to some plane.
__device__ inline Corner WindowCorner(const DataSchedule& s, const Slice& slice, const Corner& patch,
                                      const DataSchedule::Step& step) {
  return {patch.sample, patch.plane * s.window.strides[0] + step.origin[0],
          patch.row * s.window.strides[1] + step.origin[1],
          patch.column * s.window.strides[2] + step.origin[2], slice.group * s.ChannelsRead() + step.channel};
}

// The patches of a warpgroup.
struct PatchRange {
  int first, end, stride;

  __device__ PatchRange(const DataSchedule& s, int group) : stride(kHaloGroups * gridDim.x) {
    const int count = s.shape.batch / gridDim.z * s.patches.PerSample();
    first = blockIdx.z * count + group * gridDim.x + blockIdx.x;
    end = (blockIdx.z + 1) * count;
  }
};

// Runs ahead of a warpgroup's steps, and fetches their windows. One warp uses it.
class Fetcher {
 public:
  __device__ Fetcher(const DataSchedule& s, const PatchRange& range)
      : index_(range.first), patch_(CornerOf(s.patches, index_)) {}

  __device__ void FetchNext(const DataParams& p, const Slice& slice, const PatchRange& range, uint8_t* window,
                            Arrival& arrival) {
    const DataSchedule& s = p.schedule;
    if (index_ >= range.end) return;
    if (IsElected()) {
      arrival.Expect(s.window.Bytes());
      arrival.Fetch(window, p.windows, WindowCorner(s, slice, patch_, s.steps[step_]));
    }
    if (++step_ < s.step_count) return;
    step_ = 0;
    ++patch_.plane;
    if (++plane_ < s.PlanesRead()) return;
    plane_ = 0;
    index_ += range.stride;
    patch_ = CornerOf(s.patches, index_);
  }

 private:
  int index_, plane_ = 0, step_ = 0;
  Corner patch_;
};

// Starts a plane: the layers move up, and the last one is cleared. What the patch before left in the others
// is gone before this one writes a plane.
template <int kLayer, int kSheets, int kCount>
__device__ __forceinline__ void MoveLayersUp(float (&sums)[kSheets][kCount]) {
#pragma unroll
  for (int sheet = 0; sheet < kSheets; ++sheet) {
    // Without the addition, the compiler puts the moves between the products, which then wait for each other.
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      sums[sheet][i] = i + kLayer < kCount ? sums[sheet][(i + kLayer) % kCount] + 0.0f : 0;
  }
}

template <typename Epilogue, typename S, int kStacked, bool kHasPrologue>
__global__ void __launch_bounds__(kHaloThreads, 1) HaloDataKernel(const __grid_constant__ DataParams p) {
  using T = typename S::T;
  constexpr int kColumns = S::kWidth * kStacked;
  __shared__ Arrival all_arrivals[kHaloGroups][kMostStages];
  const DataSchedule& s = p.schedule;
  const Slice slice(s);
  const int group = Warpgroup(), room = s.window.Room();
  const bool fetches = WarpInGroup() == group;  // So each of a core's four schedulers has one such warp.
  uint8_t* weights = AlignedSharedMemory();
  uint8_t* windows = weights + s.WeightBytes() + group * s.stages * room;
  Arrival* arrivals = all_arrivals[group];

  const PatchRange range(s, group);
  Fetcher fetcher(s, range);
  auto fetch = [&](int stage) {
    fetcher.FetchNext(p, slice, range, windows + stage * room, arrivals[stage]);
  };
  if (fetches) {
    if (threadIdx.x % 32 < s.stages) arrivals[threadIdx.x % 32].Initialise();
    PublishShared();
    __syncwarp();
    fetch(0);
  }
  LoadWeights<S, kStacked>(s, slice, p.args.kernel, weights);
  Epilogue epilogue(s, p.args, slice);
  PublishShared();
  __syncthreads();
#pragma unroll 1
  for (int stage = 1; fetches && stage < s.stages; ++stage) fetch(stage);

  // Left alone, the warpgroups would share the tensor cores and then all leave them idle. So they pair up,
  // and take turns with their partner.
  const int partner = group ^ 2;
  if (partner < group) Signal(partner);
  float sums[S::kSheets][kColumns / 2] = {};
  Stage stage;
  auto receive = [&](const Corner& patch, const DataSchedule::Step& step) {
    if constexpr (kHasPrologue) {
      ApplyPrologue<T, 2>(p.args.prologue, s.window, p.window_columns, s.shape.batch,
                          WindowCorner(s, slice, patch, step), windows + stage.index * room,
                          arrivals[stage.index], stage.use);
      SyncWarpgroup(group);
    } else {
      arrivals[stage.index].Wait(stage.use);
    }
  };
  auto multiply = [&](int first_product, int end) {
    const Operand left = p.left.In(windows + stage.index * room), right = Operand(kColumnBytes).In(weights);
    Pin(sums);
    AwaitSignal(group);
    ForEachProduct<4 / S::kSheets>(first_product, end, [&](int i) {
#pragma unroll
      for (int sheet = 0; sheet < S::kSheets; ++sheet) {
        MultiplyAdd<T, false, false>(sums[sheet], left.At(s.products[i].left + sheet * p.sheet_pieces),
                                     right.At(i * (kColumns * kColumnBytes / kPieceBytes)));
      }
    });
    Signal(partner);
    AwaitProducts<0>();
    Pin(sums);
    SyncWarpgroup(group);
    if (fetches) fetch(stage.index);
    stage.Advance(s.stages);
  };

  int index = range.first;
  for (; index < range.end; index += range.stride) {
    Corner patch = CornerOf(s.patches, index);
    for (int plane = 0; plane < (kStacked > 1 ? s.PlanesRead() : 1); ++plane, ++patch.plane) {
      for (int step = 0, product = 0; step < s.step_count;) {
        auto multiply_step = [&] {
          const int end = s.steps[step++].products_end;
          multiply(product, end);
          product = end;
        };
        MoveLayersUp<S::kWidth / 2>(sums);
        while (true) {
          receive(patch, s.steps[step]);
          if (s.steps[step].completes) break;
          multiply_step();
        }
        // Not sooner, or the prologue would lack registers and its fence would wait for these loads.
        const bool writes = plane >= kStacked - 1;
        S share;
        typename Epilogue::Images images;
        share.Locate(s, p.runs, slice, patch, 1 - kStacked, s.steps[step].phase);
        if (writes) epilogue.Prefetch(share, images);
        multiply_step();
        if (!writes) continue;
        typename S::Values values;
        S::Arrange(sums, values);
        epilogue.Write(share, values, images);
      }
    }
  }
  // A warpgroup with a patch fewer than the first one passes its turns.
  for (int turn = 0;
       index - group * static_cast<int>(gridDim.x) < range.end && turn < s.PlanesRead() * s.step_count;
       ++turn) {
    AwaitSignal(group);
    Signal(partner);
  }
  if (group < partner) AwaitSignal(group);
  epilogue.End(slice);
}

// Only a kernel that has a prologue pays for its registers.
template <template <typename> typename Epilogue, bool kHasPrologue = false>
cudaError_t LaunchData(cudaStream_t stream, const DataSchedule& s, const HaloDataArgs& args) {
  const int run_pitch = s.IsLine() ? Runs::kPixels : s.window.columns;
  DataParams p{{},
               args,
               Divisor(s.window.columns),
               Operand(s.window.PixelBytes(), run_pitch),
               run_pitch * s.window.channels,
               Runs(s),
               s};
  if (const cudaError_t error = MapWindows(p.windows, args.in, s.shape.batch, s.window)) return error;
  const int bytes = std::max(kSummingBytes, s.WeightBytes() + kHaloGroups * s.stages * s.window.Room());
  return ForHalfType(s.shape.type, [&](auto element) {
    auto launch = [&](auto width, auto stacked, auto sheets) {
      using S = Share<decltype(element), width(), sheets()>;
      return LaunchWithShared(HaloDataKernel<Epilogue<S>, S, stacked(), kHasPrologue>,
                              dim3(s.blocks, s.Slices() * s.shape.groups, s.Samples()), kHaloThreads, bytes,
                              kHaloSharedBytes, stream, p);
    };
    auto launch_narrow = [&](auto width) {
      if (s.stacked > 1) return launch(width, Int<3>{}, Int<1>{});
      if (s.sheets > 1) return launch(width, Int<1>{}, Int<DataSchedule::kMostWidth / width()>{});
      return launch(width, Int<1>{}, Int<1>{});
    };
    if (s.width == 64) return launch(Int<64>{}, Int<1>{}, Int<1>{});
    return s.width == 16 ? launch_narrow(Int<16>{}) : launch_narrow(Int<32>{});
  });
}

}  // namespace jcc
