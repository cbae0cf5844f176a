// Launches our kernels on random shapes and tilings, for compute-sanitizer. Each array is an allocation of
// exactly its size, so an overrun shows that XLA's pooled memory would hide.
//
// Usage: kernel_sweep ROUNDS [overrun]. The second argument plants a fault, which the sanitizer must report.
#include <cstdio>
#include <random>
#include <vector>

#include "kernels/depthwise.h"
#include "kernels/norm.h"
#include "kernels/trial.h"

using namespace jcc;

std::mt19937 generator(1);
std::vector<void*> allocations;
int launches = 0, failures = 0;

int Between(int least, int most) { return least + generator() % (most - least + 1); }

void* Allocate(size_t bytes) {
  void* memory;
  cudaMalloc(&memory, bytes ? bytes : 1);
  cudaMemset(memory, 1, bytes);
  allocations.push_back(memory);
  return memory;
}

void Finish(cudaError_t status) {
  if (status || (status = cudaDeviceSynchronize())) {
    printf("error %s\n", cudaGetErrorString(status));
    failures++;
  }
  launches++;
}

void LaunchNorm(DType type, int itemsize, int channels) {
  enum { kNoMask, kMaskPerRow, kMaskPerElement };
  const int mask = Between(kNoMask, kMaskPerElement), wide = kNormAccessBytes / itemsize;
  const int accumulator = type == DType::kF64 ? 8 : 4;
  int pixels_per_row = 1;
  while (mask == kNoMask && channels * pixels_per_row % wide) pixels_per_row++;
  NormArgs args{type};
  args.channels = channels;
  args.columns = channels * pixels_per_row;
  args.rows = Between(1, 700);
  const int width = args.columns % wide || mask == kMaskPerElement ? 1 : wide, vectors = args.columns / width;
  args.tiling = {width, vectors <= 32 ? vectors : Between(11, 32), Between(1, 9)};
  args.inplace = Between(0, 3) == 0;
  args.activation = {ActivationKind(Between(0, 6)), .3};
  const size_t elements = args.rows * args.columns;
  args.x = Allocate(elements * itemsize);
  args.dy = Allocate(elements * itemsize);
  args.vectors = Allocate(5 * channels * accumulator);
  args.sums = Allocate(2 * channels * accumulator);
  args.residual = Between(0, 1) ? Allocate(elements * itemsize) : nullptr;
  args.mask_per_row = mask == kMaskPerRow;
  args.mask = mask ? static_cast<bool*>(Allocate(args.mask_per_row ? args.rows : elements)) : nullptr;
  args.reduced = Allocate(3 * channels * accumulator);
  args.workspace = Allocate(3 * args.tiling.blocks * args.columns * accumulator);
  Finish(NormStatistics(0, args));
  args.out = args.inplace ? const_cast<void*>(args.x) : Allocate(elements * itemsize);
  Finish(NormApply(0, args));
  Finish(NormBackwardApply(0, args));
  args.out = args.residual ? Allocate(elements * itemsize) : nullptr;
  args.reduced = Allocate(2 * channels * accumulator);
  args.workspace = Allocate(2 * args.tiling.blocks * args.columns * accumulator);
  Finish(NormBackwardReduce(0, args));
}

// With a `window`, its kernel and stride.
DepthwiseAxis RandomAxis(bool last, const int* window) {
  DepthwiseAxis axis;
  do {
    axis.input = Between(1, last ? 30 : 8);
    axis.kernel = Between(1, last ? (Between(0, 5) ? 9 : 18) : 3);
    axis.stride = Between(0, 1) ? 1 : Between(2, 4);
    axis.dilation = Between(0, 2) ? 1 : Between(2, 4);
    if (window) axis = {Between(1, 30), 0, window[0], window[1], 0, 1};
    axis.before = Between(-2, 9);
    const int span = axis.input + axis.before + Between(-2, 9) - axis.dilation * (axis.kernel - 1) - 1;
    axis.output = span < 0 ? 0 : span / axis.stride + 1;
  } while (!axis.output);
  return axis;
}

void LaunchDepthwise(DType type, int itemsize, int channels, bool sliding) {
  constexpr int kWindows[][2] = {{3, 1}, {5, 1}, {7, 1}, {3, 2}, {5, 2}};
  const int* window = sliding ? kWindows[Between(0, 4)] : nullptr;
  const int wide = sliding ? 2 : kDepthwiseAccessBytes / itemsize, width = channels % wide ? 1 : wide,
            vectors = channels / width;
  DepthwiseArgs args{type};
  args.tiling = {width, vectors <= 64 ? vectors : Between(22, 64), Between(1, 7)};
  args.batch = Between(1, 2);
  args.channels = channels;
  size_t inputs = args.batch * channels, outputs = inputs, weights = channels;
  const int rank = sliding ? 2 : Between(1, 3);
  for (int i = 0; i < 3; i++) {
    args.axes[i] = i < 3 - rank ? DepthwiseAxis{1, 1, 1, 1, 0, 1} : RandomAxis(i == 2, window);
    inputs *= args.axes[i].input;
    outputs *= args.axes[i].output;
    weights *= args.axes[i].kernel;
  }
  void *x = Allocate(inputs * itemsize), *y = Allocate(outputs * itemsize), *w = Allocate(weights * itemsize);
  auto floats = [](size_t count) { return static_cast<float*>(Allocate(count * sizeof(float))); };
  args.activation = {ActivationKind(Between(0, 6)), .3};
  args.bias = Between(0, 1) ? floats(channels) : nullptr;
  if (Between(0, 1)) {
    args.moments = floats(3 * channels);
    args.workspace = floats(3 * channels * args.tiling.blocks);
  }
  const bool residual = !sliding && Between(0, 1);
  args.band_rows = Between(1, 30);
  args.a = x, args.b = w, args.out = y;
  args.residual = residual ? Allocate(outputs * itemsize) : nullptr;
  Finish((sliding ? SlidingFprop : DepthwiseFprop)(0, args));
  if (sliding) args.moments = nullptr;
  args.a = y, args.out = x;
  args.residual = residual ? Allocate(inputs * itemsize) : nullptr;
  Finish((sliding ? SlidingDgrad : DepthwiseDgrad)(0, args));
  args.a = x, args.b = y, args.out = w;
  args.parts = Between(1, 12);
  args.workspace = floats(args.parts * weights);
  Finish((sliding ? SlidingWgrad : DepthwiseWgrad)(0, args));
  if (!sliding || window[0] > 3 * window[1]) return;
  const NormBehind norm{Allocate(outputs * itemsize), floats(5 * channels), floats(2 * channels), x,
                        Allocate(weights * itemsize)};
  args.a = y, args.b = w, args.out = Allocate(inputs * itemsize);
  args.workspace = floats(args.tiling.blocks * weights);
  Finish(SlidingBackward(0, args, norm));
}

void LaunchTrial(DType type, int itemsize) {
  const int count = Between(1, Between(0, 1) ? 300 : 300000), length = Between(1, 9);
  void* data = Allocate(count * itemsize);
  Finish(FillWithNoise(0, type, count, 0, 1, data));
  Finish(Digest(0, type, count, data, length, static_cast<float*>(Allocate(length * sizeof(float)))));
}

void LaunchOverrun() {
  NormArgs args{DType::kF32, {1, 1, 1}, 64, 1, 1};
  args.x = Allocate(16);
  args.reduced = Allocate(12);
  args.workspace = Allocate(12);
  Finish(NormStatistics(0, args));
}

int main(int argc, char** argv) {
  if (argc < 2) return puts("usage: kernel_sweep ROUNDS [overrun]"), 2;
  constexpr int kChannels[] = {1, 3, 4, 8, 20, 35, 64, 144, 264}, kItemsizes[] = {2, 2, 4, 8};
  for (int round = atoi(argv[1]); round > 0; round--) {
    const int type = Between(0, 3), channels = kChannels[Between(0, 8)];
    LaunchNorm(DType(type), kItemsizes[type], channels);
    if (DType(type) != DType::kF64) {
      LaunchDepthwise(DType(type), kItemsizes[type], channels, false);
      LaunchDepthwise(DType(type), kItemsizes[type], channels + channels % 2, true);
    }
    LaunchTrial(DType(type), kItemsizes[type]);
    for (void* memory : allocations) cudaFree(memory);
    allocations.clear();
  }
  if (argc > 2) LaunchOverrun();
  printf("%d launches, %d errors\n", launches, failures);
  return failures > 0;
}
