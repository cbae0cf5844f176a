// Launches our kernels on random shapes and tilings, for compute-sanitizer. Each array is an allocation of
// exactly its size, so an overrun shows that XLA's pooled memory would hide.
//
// Usage: kernel_sweep ROUNDS [overrun]. The second argument plants a fault, which the sanitizer must report.
#include <cstdio>
#include <random>
#include <vector>

#include "kernels/conv/gram_backward.h"
#include "kernels/depthwise/depthwise.h"
#include "kernels/halo/halo.h"
#include "kernels/hopper/hopper.h"
#include "kernels/norm/norm.h"
#include "kernels/pool/pool.h"
#include "kernels/trial/trial.h"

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

Activation RandomActivation() { return {ActivationKind(Between(0, std::size(kActivationNames) - 1)), .3}; }

void LaunchNorm(DType type, int itemsize, int channels) {
  enum { kNoMask, kMaskPerRow, kMaskPerElement };
  const int mask = Between(kNoMask, kMaskPerElement), accumulator = ItemSize(AccumulatorType(type));
  NormArgs args{type};
  args.channels = channels;
  args.samples = Between(0, 1) ? 1 : Between(2, 5);
  args.per_sample = Between(0, 1);
  args.mask_per_row = mask == kMaskPerRow;
  DivideNorm(args, Between(1, 200) << Between(0, 3), mask != kNoMask, Between(1, 12));
  args.inplace = Between(0, 3) == 0;
  args.activation = RandomActivation();
  const size_t rows = args.samples * args.rows, elements = rows * args.columns;
  auto per_channel = [&](int count, bool per_sample) {
    return Allocate(count * (per_sample ? args.samples : 1) * channels * accumulator);
  };
  auto reduce = [&](auto launch, int fields) {
    args.reduced = per_channel(fields, true);
    args.workspace = Allocate(args.tiling.blocks * args.PartBytes(fields));
    Finish(launch(0, args));
  };
  args.x = Allocate(elements * itemsize);
  args.dy = Allocate(elements * itemsize);
  args.vectors = per_channel(kVectorRows, args.per_sample);
  args.correction = per_channel(kCorrectionRows, args.per_sample);
  args.residual = Between(0, 1) ? Allocate(elements * itemsize) : nullptr;
  args.mask = mask ? static_cast<bool*>(Allocate(args.mask_per_row ? rows : elements)) : nullptr;
  reduce(NormStatistics, kMomentFields);
  reduce(GateSqueeze, 1);
  reduce(GateBackwardReduce, kGateSums);
  args.out = args.residual ? Allocate(elements * itemsize) : nullptr;
  reduce(NormBackwardReduce, kNormSums);
  args.out = args.inplace ? const_cast<void*>(args.x) : Allocate(elements * itemsize);
  args.gate = Between(0, 1) ? per_channel(1, true) : nullptr;
  Finish(NormApply(0, args));
  if (args.gate) args.gate = per_channel(2, true);
  if (!args.gate) args.skip = args.residual;
  Finish(NormBackwardApply(0, args));
}

void LaunchPools(DType type, int itemsize, int channels) {
  PoolArgs args{type};
  args.batch = Between(1, 3);
  args.channels = channels;
  size_t inputs = args.batch, outputs = inputs;
  const bool halves = Between(0, 2) == 0;
  for (WindowAxis& axis : args.axes) {
    axis = {Between(1, 9), 0, Between(1, 5), Between(1, 4), Between(0, 3), 1};
    if (halves) axis = {axis.input, 0, Between(1, 3), 2, Between(0, 1), 1};
    axis.output = std::max(0, axis.input + axis.before + Between(0, 3) - axis.kernel) / axis.stride + 1;
    if (halves && &axis == args.axes) axis = {axis.input, axis.input, 1, 1, 0, 1};
    inputs *= axis.input;
    outputs *= axis.output;
  }
  void *x = Allocate(inputs * channels * itemsize), *y = Allocate(outputs * channels * itemsize);
  args.winners = static_cast<uint8_t*>(Allocate(outputs * channels));
  args.per_sample = Between(0, 1);
  const size_t vectors = kVectorRows * (args.per_sample ? args.batch : 1) * channels;
  args.vectors = Between(0, 1) ? Allocate(vectors * ItemSize(AccumulatorType(type))) : nullptr;
  args.activation = RandomActivation();
  args.divides_by_count = Between(0, 1);
  args.in = x, args.out = y;
  DividePool(args, outputs, 1);
  Finish(MaxPool(0, args));
  Finish(SumPool(0, args));
  args.in = y, args.out = x;
  DividePool(args, inputs, 1);
  Finish(MaxPoolBackward(0, args));
  Finish(SumPoolBackward(0, args));
}

// With a `window`, its kernel and stride.
WindowAxis RandomAxis(bool last, const int* window) {
  WindowAxis axis;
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
    args.axes[i] = i < 3 - rank ? WindowAxis{1, 1, 1, 1, 0, 1} : RandomAxis(i == 2, window);
    inputs *= args.axes[i].input;
    outputs *= args.axes[i].output;
    weights *= args.axes[i].kernel;
  }
  void *x = Allocate(inputs * itemsize), *y = Allocate(outputs * itemsize), *w = Allocate(weights * itemsize);
  auto floats = [](size_t count) { return static_cast<float*>(Allocate(count * sizeof(float))); };
  args.activation = RandomActivation();
  args.scale = Between(0, 1) ? floats(channels) : nullptr;
  args.bias = Between(0, 1) ? floats(channels) : nullptr;
  if (Between(0, 1)) {
    args.moments = floats(3 * channels);
    args.workspace = floats(3 * channels * args.tiling.blocks);
  }
  const bool residual = !sliding && Between(0, 1);
  args.band_rows = Between(1, 30);
  args.a = x, args.b = w, args.out = y;
  args.residual = residual ? Allocate(outputs * itemsize) : nullptr;
  Finish((sliding ? SlidingFprop : StripsFprop)(0, args));
  if (sliding) args.moments = nullptr;
  args.a = y, args.out = x;
  args.residual = residual ? Allocate(inputs * itemsize) : nullptr;
  Finish((sliding ? SlidingDgrad : StripsDgrad)(0, args));
  args.a = x, args.b = y, args.out = w;
  args.parts = Between(1, 12);
  args.workspace = floats(args.parts * weights);
  Finish((sliding ? SlidingWgrad : StripsWgrad)(0, args));
  if (!sliding || window[0] > 3 * window[1]) return;
  NormBehind norm{Allocate(outputs * itemsize),
                  floats(kVectorRows * channels),
                  floats(kCorrectionRows * channels),
                  Between(0, 1) ? floats(2 * args.batch * channels) : nullptr,
                  x,
                  Allocate(weights * itemsize)};
  args.a = y, args.b = w, args.out = Allocate(inputs * itemsize);
  args.workspace = floats(args.tiling.blocks * weights);
  Finish(SlidingBackward(0, args, norm));
  if (itemsize != 2) return;
  const bool normalises = Between(0, 1);
  args.prologue = {normalises ? floats(kVectorRows * channels) : nullptr, false, {ActivationKind::kSilu}};
  norm.is_rectified = !normalises && Between(0, 1);
  norm.sums = floats((normalises ? kNormSums : 1) * channels);
  args.workspace = floats(args.tiling.blocks * (weights + kNormSums * channels));
  Finish(SlidingBackward(0, args, norm));
  args.a = x, args.out = y;
  Finish(SlidingFprop(0, args));
}

void LaunchGram() {
  GramBackwardArgs args{Between(1, 400), kGramChannelMultiple * Between(1, 36),
                        kGramChannelMultiple * Between(1, 20)};
  const size_t ins = args.channels_in, outs = args.channels_out;
  args.g = Allocate(2 * args.rows * outs);
  args.x = Allocate(2 * args.rows * ins);
  args.matrix = Allocate(2 * (outs + 2 * ins) * ins);
  args.shift = static_cast<float*>(Allocate(4 * ins));
  args.dx = Allocate(2 * args.rows * ins);
  Finish(GramBackward(0, args));
}

void LaunchProduct() {
  auto channels = [](int most) { return kHopperChannelMultiple * Between(1, most); };
  ProductArgs args{Between(1, 400), channels(40), 64 << Between(0, 2)};
  const size_t rows = args.rows, columns = args.columns;
  size_t terms = 0;
  for (int i = 0, sides = Between(1, ProductArgs::kMostSides); i < sides; ++i) {
    const int width = channels(24);
    args.sides[i] = {Allocate(2 * rows * width), width};
    terms += width;
  }
  args.matrix = Allocate(2 * terms * columns);
  args.scale = Between(0, 1) ? static_cast<float*>(Allocate(4 * columns)) : nullptr;
  args.shift = Between(0, 1) ? static_cast<float*>(Allocate(4 * columns)) : nullptr;
  args.residual = Between(0, 1) ? Allocate(2 * rows * columns) : nullptr;
  args.activation = RandomActivation();
  args.out = Allocate(2 * rows * columns);
  Finish(HopperProduct(0, args));
  args.source = Allocate(2 * rows * columns);
  args.totals = static_cast<float*>(Allocate(4 * columns));
  args.workspace = static_cast<float*>(Allocate(4 * args.RowTiles() * columns));
  Finish(HopperProductBackward(0, args));
}

void LaunchHalo() {
  HaloShape shape{Between(0, 1) ? DType::kBF16 : DType::kF16, Between(1, 3), Between(0, 2) ? 1 : 2};
  const int multiple = 8 * shape.groups, rank = Between(1, 3);
  shape.ins = multiple * Between(1, 8);
  shape.outs = multiple * Between(1, 8);
  shape.per_sample = Between(0, 1);
  shape.cores = Between(1, 6);
  const int ins = shape.groups * shape.ins, outs = shape.groups * shape.outs;
  size_t x = 2 * shape.batch * ins, y = 2 * shape.batch * outs, weights = shape.ins * outs;
  for (int i = 0; i < 3; ++i) {
    const int most = rank == 1 ? 200 : 40 / rank;
    shape.axes[i] = {Between(1, most),      Between(1, most), Between(0, 1) ? 3 : Between(1, 4),
                     Between(0, 3) ? 1 : 2, Between(-1, 3),   Between(0, 3) ? 1 : 3};
    if (i < 3 - rank) shape.axes[i] = {1, 1, 1, 1, 0, 1};
    x *= shape.axes[i].input;
    y *= shape.axes[i].output;
    weights *= shape.axes[i].kernel;
  }
  const int samples = shape.per_sample ? shape.batch : 1;
  auto floats = [](size_t count) { return static_cast<float*>(Allocate(count * sizeof(float))); };
  const Prologue norm{floats(kVectorRows * samples * ins), shape.per_sample, {ActivationKind::kSilu}};
  const Prologue prologue = Between(0, 1) ? norm : Prologue{nullptr, false, {ActivationKind(Between(0, 1))}};
  auto with_reduced = [&](HaloDataArgs args, const DataSchedule& schedule, int values) {
    args.reduced = floats(values * samples);
    args.workspace = floats(values * samples * schedule.blocks);
    return args;
  };
  if (const auto schedule = ScheduleData(shape, false)) {
    const HaloDataArgs args{Allocate(x), Allocate(2 * weights), Allocate(y),  prologue,
                            nullptr,     floats(outs),          floats(outs), Allocate(y)};
    Finish(HaloConvolve(0, *schedule, args));
    Finish(HaloConvolveWithMoments(0, *schedule, with_reduced(args, *schedule, kMomentFields * outs)));
  }
  if (const auto schedule = ScheduleData(shape, true)) {
    HaloDataArgs args{Allocate(y), Allocate(2 * weights), Allocate(x), norm, Allocate(x)};
    args.residual = Allocate(x);
    Finish(HaloThroughActivation(0, *schedule, args));
    Finish(HaloWithNormSums(0, *schedule, with_reduced(args, *schedule, kNormSums * ins)));
  }
  if (const auto schedule = ScheduleFilter(shape)) {
    float* workspace = floats(schedule->blocks * schedule->PartBytes() / sizeof(float));
    Finish(HaloFilterGradient(
        0, *schedule,
        {Allocate(x), Allocate(y), prologue, Allocate(2 * weights), false, floats(outs), workspace}));
  }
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
  cudaDeviceProp device{};
  cudaGetDeviceProperties(&device, 0);
  const int architecture = 10 * device.major + device.minor;
  for (int round = atoi(argv[1]); round > 0; round--) {
    const int type = Between(0, 3), channels = kChannels[Between(0, 8)];
    LaunchNorm(DType(type), kItemsizes[type], channels);
    if (DType(type) != DType::kF64) {
      LaunchDepthwise(DType(type), kItemsizes[type], channels, false);
      LaunchDepthwise(DType(type), kItemsizes[type], channels + channels % 2, true);
    }
    if (architecture >= kGramLeastArchitecture) LaunchGram();
    if (architecture == kHopperArchitecture) {
      LaunchProduct();
      LaunchHalo();
    }
    LaunchPools(DType(type), kItemsizes[type], channels);
    LaunchTrial(DType(type), kItemsizes[type]);
    for (void* memory : allocations) cudaFree(memory);
    allocations.clear();
  }
  if (argc > 2) LaunchOverrun();
  printf("%d launches, %d errors\n", launches, failures);
  return failures > 0;
}
