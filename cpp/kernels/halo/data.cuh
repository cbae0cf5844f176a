// fprop and dgrad, with any epilogue. A block keeps its slice of the kernel in shared memory. Its warpgroups
// work on their own patches, so that one's epilogue overlaps the others' products.
//
// An epilogue is a class of a Share. It is made before the first patch and ended after the last, by all
// threads. For each patch it may `Prefetch` what it needs while the products run, and must `Write` the sums.
#pragma once

#include "kernels/halo/patch.cuh"

namespace jcc {

struct DataParams {
  CUtensorMap windows;
  HaloDataArgs args;
  Divisor window_columns;
  DataSchedule schedule;
};
static_assert(sizeof(DataParams) <= 4096, "Older drivers take no more.");

// Writes each product's right side with a row for each column. In global memory a piece is adjacent terms for
// dgrad, but adjacent columns for fprop.
template <typename S, int kStacked>
__device__ void LoadWeights(const DataSchedule& s, const Slice& slice, const void* kernel, uint8_t* weights) {
  using T = typename S::T;
  constexpr int kPiecesPerProduct = S::kWidth * kTermsPerProduct / kPieceChannels, kInFlight = 4;
  const int plane_taps = s.shape.axes[1].kernel * s.shape.axes[2].kernel;
  const int count = s.product_count * kStacked * kPiecesPerProduct, piece = threadIdx.x % kPiecesPerProduct;
  const int term = s.transposed ? piece % 2 * kPieceChannels : piece % kTermsPerProduct;
  const int channel = s.transposed ? piece / 2 : piece / kTermsPerProduct * kPieceChannels;
  for (int first = threadIdx.x; first < count; first += kInFlight * kHaloThreads) {
    uint4 values[kInFlight] = {};
    int places[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      const int index = min(first + u * kHaloThreads, count - 1) / kPiecesPerProduct,
                layer = index % kStacked;
      const DataSchedule::Product product = s.products[index / kStacked];
      // The first layer completes first, so it takes the tap that reads the last plane.
      const int tap = product.tap + (kStacked - 1 - layer) * (s.transposed ? -plane_taps : plane_taps);
      const int read = product.term + term, written = slice.first + channel;
      const int64_t row = tap * s.shape.ins + (s.transposed ? written : read);
      const int64_t offset =
          (row * s.shape.groups + slice.group) * s.shape.outs + (s.transposed ? read : written);
      if (read < s.ChannelsRead() && channel < slice.count) {
        values[u] = *reinterpret_cast<const uint4*>(static_cast<const T*>(kernel) + offset);
      }
      places[u] = product.right * kPieceBytes + layer * S::kWidth * 128 + term * sizeof(T);
    }
#pragma unroll
    for (int u = 0; u < kInFlight; ++u) {
      if (first + u * kHaloThreads >= count) break;
      auto place = [&](int k) { return weights + Swizzled(places[u] + S::ColumnOf(channel + k) * 128, 128); };
      if (s.transposed) {
        *reinterpret_cast<uint4*>(place(0)) = values[u];
        continue;
      }
      const uint32_t words[] = {values[u].x, values[u].y, values[u].z, values[u].w};
#pragma unroll
      for (int k = 0; k < kPieceChannels; ++k)
        *reinterpret_cast<uint16_t*>(place(k)) = words[k / 2] >> k % 2 * 16;
    }
  }
}

// A place in a warpgroup's work.
struct Cursor {
  int patch_index, plane = 0, step = 0;
  Corner patch;

  __device__ Cursor(const DataSchedule& s, int first)
      : patch_index(first), patch(CornerOf(s.patches, first)) {}

  __device__ void Advance(const DataSchedule& s) {
    if (++step < s.step_count) return;
    step = 0;
    if (++plane < s.patches.size[0] + s.stacked - 1) return;
    plane = 0;
    patch_index += kHaloGroups * gridDim.x;
    patch = CornerOf(s.patches, patch_index);
  }

  __device__ Corner WindowCorner(const DataSchedule& s, const Slice& slice) const {
    const DataSchedule::Step& now = s.steps[step];
    return {patch.sample, (patch.plane + plane) * s.window.strides[0] + now.origin[0],
            patch.row * s.window.strides[1] + now.origin[1],
            patch.column * s.window.strides[2] + now.origin[2], slice.group * s.ChannelsRead() + now.channel};
  }
};

template <typename Epilogue, typename S, int kStacked, bool kHasPrologue>
__global__ void __launch_bounds__(kHaloThreads, 1) HaloDataKernel(const __grid_constant__ DataParams p) {
  using T = typename S::T;
  __shared__ Arrival all_arrivals[kHaloGroups][kMostStages];
  const DataSchedule& s = p.schedule;
  const Slice slice(s);
  const int group = Warpgroup(), room = s.window.Room();
  const bool fetches = threadIdx.x % kGroupThreads == 0;
  uint8_t* weights = AlignedSharedMemory();
  uint8_t* windows = weights + s.WeightBytes() + group * s.stages * room;
  Arrival* arrivals = all_arrivals[group];

  const int count = s.shape.batch / gridDim.z * s.patches.PerSample(), end = (blockIdx.z + 1) * count;
  Cursor cursor(s, end - count + group * gridDim.x + blockIdx.x), ahead = cursor;
  auto fetch = [&](int stage) {
    if (fetches && ahead.patch_index < end) {
      arrivals[stage].Expect(s.window.Bytes());
      arrivals[stage].Fetch(windows + stage * room, p.windows, ahead.WindowCorner(s, slice));
    }
    ahead.Advance(s);
  };
  if (fetches) {
    for (int stage = 0; stage < s.stages; ++stage) arrivals[stage].Initialise();
    PublishShared();
  }
  for (int stage = 0; stage < s.stages; ++stage) fetch(stage);
  LoadWeights<S, kStacked>(s, slice, p.args.kernel, weights);
  Epilogue epilogue(s, p.args, slice);
  PublishShared();
  __syncthreads();

  float sums[S::kWidth * kStacked / 2] = {};
  // Left alone, the warpgroups would share the tensor cores and then all leave them idle. So they pair up,
  // and take turns with their partner. One that has run out of patches passes.
  const int partner = group ^ 2, behind_first = group * gridDim.x;
  if (partner < group) Signal(partner);
  for (Stage stage; cursor.patch_index - behind_first < end; cursor.Advance(s), stage.Advance(s.stages)) {
    if (cursor.patch_index >= end) {
      AwaitSignal(group);
      Signal(partner);
      continue;
    }
    const DataSchedule::Step& step = s.steps[cursor.step];
    uint8_t* window = windows + stage.index * room;
    if constexpr (kHasPrologue) {
      ApplyPrologue<T, 2>(p.args.prologue, s.window, p.window_columns, s.shape.batch,
                          cursor.WindowCorner(s, slice), window, arrivals[stage.index], stage.use);
      SyncWarpgroup(group);
    } else {
      arrivals[stage.index].Wait(stage.use);
    }
    const bool writes = step.completes && cursor.plane >= kStacked - 1;
    S share;
    if (writes) {
      Corner patch = cursor.patch;
      patch.plane += cursor.plane - (kStacked - 1);
      share.Locate(s, slice, patch, step.phase);
      epilogue.Prefetch(share);
    }

    const Operand left(window, s.window.PixelBytes(), s.patches.size[1] == 1 ? 8 : s.window.columns);
    const Operand right(weights, 128);
    const int first_product = cursor.step ? s.steps[cursor.step - 1].products_end : 0,
              last = step.products_end;
    Pin(sums);
    AwaitSignal(group);
    ForEachProduct(first_product, last, [&](int i) {
      MultiplyAdd<T, false, false>(sums, left.At(s.products[i].left), right.At(s.products[i].right));
    });
    EndProducts();
    Signal(partner);
    AwaitProducts<0>();
    Pin(sums);
    SyncWarpgroup(group);
    fetch(stage.index);

    if (writes) epilogue.Write(share, sums);
    if (!step.completes) continue;
    // The layers move up. What the last patch left in them is gone before this one writes a plane. Without
    // the addition, the compiler puts the moves between the products, which then wait for each other.
    constexpr int kLayer = S::kWidth / 2, kKept = kLayer * (kStacked - 1);
#pragma unroll
    for (int i = 0; i < kKept + kLayer; ++i)
      sums[i] = i < kKept ? sums[(i + kLayer) % (kKept + kLayer)] + 0.0f : 0;
  }
  if (group < partner) AwaitSignal(group);
  epilogue.End(slice);
}

// Only a kernel that has a prologue pays for its registers.
template <template <typename> typename Epilogue, bool kHasPrologue = false>
cudaError_t LaunchData(cudaStream_t stream, const DataSchedule& s, const HaloDataArgs& args) {
  DataParams p{{}, args, Divisor(s.window.columns), s};
  if (const cudaError_t error = MapWindows(p.windows, args.in, s.shape.batch, s.window)) return error;
  const int bytes = std::max(kSummingBytes, s.WeightBytes() + kHaloGroups * s.stages * s.window.Room());
  return ForHalfType(s.shape.type, [&](auto element) {
    auto launch = [&](auto width, auto stacked) {
      using S = Share<decltype(element), width()>;
      return LaunchWithShared(HaloDataKernel<Epilogue<S>, S, stacked(), kHasPrologue>,
                              dim3(s.blocks, s.Slices() * s.shape.groups, s.Samples()), kHaloThreads, bytes,
                              kHaloSharedBytes, stream, p);
    };
    if (s.stacked > 1) return s.width == 16 ? launch(Int<16>{}, Int<3>{}) : launch(Int<32>{}, Int<3>{});
    if (s.width == 64) return launch(Int<64>{}, Int<1>{});
    return s.width == 16 ? launch(Int<16>{}, Int<1>{}) : launch(Int<32>{}, Int<1>{});
  });
}

}  // namespace jcc
