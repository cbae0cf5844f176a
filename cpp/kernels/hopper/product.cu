// A matrix product with several left sides and an epilogue: a 1x1 convolution, or the Gram strategy's dx.
#include "kernels/common/activation.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/hopper/hopper.h"
#include "kernels/hopper/wgmma.cuh"

namespace jcc {
namespace {

using Pair = Pack<__nv_bfloat16, 2>;

// A block makes kRows rows, half of them in each warpgroup. Its columns, and the terms, come in panels.
constexpr int kRows = 128, kPanel = 64, kRowBytes = 2 * kPanel, kMostStages = 4;
constexpr int kTallBytes = kRows * kRowBytes, kSquareBytes = kPanel * kRowBytes;

constexpr int StageBytes(int panels) { return kTallBytes + panels * kSquareBytes; }
constexpr int BlocksPerCore(int panels) { return panels > 2 ? 1 : 2; }
constexpr int MostSharedBytes(int panels) { return (BlocksPerCore(panels) == 1 ? 208 : 96) * 1024; }

struct Params {
  CUtensorMap sides[ProductArgs::kMostSides], matrix, residual, out;
  ProductArgs args;
  int steps, stages;
  int result_offset;  // In shared memory. Without a residual to hold, the result takes the stages' place.
};

// Goes through the terms a panel at a time. A side's last panel is filled up with zeros.
template <int kPanels>
struct Fetcher {
  const Params& p;
  int top, left;
  int side = 0, term = 0, terms_before = 0;

  __device__ void FetchNext(uint8_t* stage, Arrival& arrival) {
    arrival.Expect(StageBytes(kPanels));
    arrival.Fetch(stage, p.sides[side], term, top);
    for (int i = 0; i < kPanels; ++i) {
      arrival.Fetch(stage + kTallBytes + i * kSquareBytes, p.matrix, left + i * kPanel, terms_before + term);
    }
    term += kPanel;
    if (term >= p.args.sides[side].width) {
      terms_before += p.args.sides[side++].width;
      term = 0;
    }
  }
};

// Leaves one panel of the result in shared memory, where the residual was.
__device__ __forceinline__ void Finish(const ProductArgs& args, float (&sums)[32], const float2* affine,
                                       uint8_t* tile) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  auto column = [](int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; };
  auto cell = [&](int i) {
    const int offset = (row + i / 2 % 2 * 8) * kRowBytes + 2 * column(i);
    return reinterpret_cast<Pair*>(tile + Swizzled(offset, kRowBytes));
  };
#pragma unroll
  for (int i = 0; i < 32; ++i) sums[i] = fma(sums[i], affine[column(i)].x, affine[column(i)].y);
  if (args.residual) {
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const Pair residual = *cell(i);
      sums[i] += residual[0];
      sums[i + 1] += residual[1];
    }
  }
  WithActivation(args.activation.kind, static_cast<float>(args.activation.alpha), [&](auto activation) {
#pragma unroll
    for (float& sum : sums) sum = activation.Value(sum);
  });
#pragma unroll
  for (int i = 0; i < 32; i += 2) *cell(i) = Pair::Round({sums[i], sums[i + 1]});
}

template <int kPanels>
__global__ void __launch_bounds__(kBlockThreads, BlocksPerCore(kPanels))
    ProductKernel(const __grid_constant__ Params p) {
  __shared__ Arrival arrivals[kMostStages + 1];
  __shared__ float2 affine[kPanels * kPanel];
  const ProductArgs& args = p.args;
  uint8_t *stages = AlignedSharedMemory(), *result = stages + p.result_offset;
  auto stage = [&](int index) { return stages + index * StageBytes(kPanels); };
  Arrival& of_residual = arrivals[kMostStages];

  // Blocks that share their rows run together, so the L2 cache serves all but the first.
  const uint32_t across = (args.columns + kPanels * kPanel - 1) / (kPanels * kPanel);
  const int top = blockIdx.x / across * kRows, left = blockIdx.x % across * kPanels * kPanel;
  Fetcher<kPanels> fetcher{p, top, left};
  if (threadIdx.x == 0) {
    for (Arrival& arrival : arrivals) arrival.Initialise();
    PublishShared();
    for (int i = 0; i < p.stages; ++i) fetcher.FetchNext(stage(i), arrivals[i]);
    if (args.residual) {
      of_residual.Expect(kPanels * kTallBytes);
      for (int i = 0; i < kPanels; ++i) {
        of_residual.Fetch(result + i * kTallBytes, p.residual, left + i * kPanel, top);
      }
    }
  }
  if (threadIdx.x < kPanels * kPanel) {
    const int column = min(left + static_cast<int>(threadIdx.x), args.columns - 1);
    affine[threadIdx.x] = {args.scale ? args.scale[column] : 1, args.shift ? args.shift[column] : 0};
  }
  __syncthreads();

  const int first_row = Warpgroup() * kRows / 2;
  float sums[kPanels][32] = {};
#pragma unroll
  for (auto& panel : sums) Pin(panel);
#pragma unroll 1
  for (int step = 0, now = 0, last = 0, round = 0; step < p.steps; ++step) {
    arrivals[now].Wait(round);
    const Operand side(stage(now) + first_row * kRowBytes, kRowBytes),
        matrix(stage(now) + kTallBytes, kRowBytes);
    BeginProducts();
#pragma unroll
    for (int term = 0; term < kPanel; term += kTermsPerProduct) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        MultiplyAdd<__nv_bfloat16, false, true>(sums[i], side.At(term / 8),
                                                matrix.At((i * kPanel + term) * kRowBytes / 16));
      }
    }
    EndProducts();
    AwaitProducts<1>();
    if (step > 0 && step - 1 + p.stages < p.steps) {
      __syncthreads();  // Both warpgroups are done with the last step's stage.
      if (threadIdx.x == 0) fetcher.FetchNext(stage(last), arrivals[last]);
    }
    last = now++;
    if (now == p.stages) now = 0, ++round;
  }
  AwaitProducts<0>();
#pragma unroll
  for (auto& panel : sums) Pin(panel);
  __syncthreads();

  if (args.residual) of_residual.Wait(0);
#pragma unroll
  for (int i = 0; i < kPanels; ++i) {
    if (left + i * kPanel < args.columns) Finish(args, sums[i], affine + i * kPanel, result + i * kTallBytes);
  }
  PublishShared();
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 0; i < kPanels && left + i * kPanel < args.columns; ++i) {
      StoreTile(result + i * kTallBytes, p.out, left + i * kPanel, top);
    }
    FinishStores();
  }
}

template <int kPanels>
cudaError_t Launch(cudaStream_t stream, Params& p) {
  constexpr int kResultBytes = kPanels * kTallBytes, kMostBytes = MostSharedBytes(kPanels);
  const int room = kMostBytes - (p.args.residual ? kResultBytes : 0);
  p.stages = std::min({p.steps, kMostStages, room / StageBytes(kPanels)});
  const int of_stages = p.stages * StageBytes(kPanels);
  p.result_offset = p.args.residual ? of_stages : 0;
  const int blocks = CeilDiv(p.args.rows, kRows) * CeilDiv(p.args.columns, kPanels * kPanel);
  return LaunchWithShared(ProductKernel<kPanels>, blocks, kBlockThreads,
                          std::max(of_stages, p.result_offset + kResultBytes), kMostBytes, stream, p);
}

}  // namespace

cudaError_t HopperProduct(cudaStream_t stream, const ProductArgs& args) {
  Params p{};
  p.args = args;
  cudaError_t error = cudaSuccess;
  auto map = [&](CUtensorMap& tiles, const void* data, int rows, int columns, int tile_rows) {
    if (data && !error) error = MapTiles(tiles, data, {columns, rows}, {kPanel, tile_rows}, {1, 1});
  };
  int terms = 0;
  for (int i = 0; i < ProductArgs::kMostSides; ++i) {
    map(p.sides[i], args.sides[i].data, args.rows, args.sides[i].width, kRows);
    terms += args.sides[i].width;
    p.steps += CeilDiv(args.sides[i].width, kPanel);
  }
  map(p.matrix, args.matrix, terms, args.columns, kPanel);
  map(p.residual, args.residual, args.rows, args.columns, kRows);
  map(p.out, args.out, args.rows, args.columns, kRows);
  if (error) return error;
  if (args.tile_columns == kPanel) return Launch<1>(stream, p);
  return args.tile_columns == 2 * kPanel ? Launch<2>(stream, p) : Launch<4>(stream, p);
}

}  // namespace jcc
