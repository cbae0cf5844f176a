// The calls of fprop and dgrad on tensor cores, for narrow layers and for wide ones.
#include "calls/halo_call.h"
#include "kernels/norm/args.h"

namespace jcc {
namespace {

constexpr int kMostNarrowChannels = 1024, kStaticBytesOfWideKernels = 24 * 1024;

// What follows the products.
struct Epilogue {
  Argument kind;
  Activation activation;
  bool per_sample;
  std::optional<Reduced> reduced;
  std::string name_of_reduced;
  std::optional<Argument> formula;  // Of a norm over channels.
};

// A call whose arrays have all been taken, apart from what its epilogue reduces.
struct Pass {
  HaloCall& conv;
  bool transposed;
  HaloDataArgs args;
  Argument prologue;
  Epilogue epilogue;

  Launches PrepareWeights(const PatchSchedule& s) {
    const int squares = s.Slices() * s.width / kSquareSide, blocks = squares * conv.groups;
    PreparedWeights& prepared = args.prepared;
    prepared.squares = conv.call.TakeWorkspace(int64_t{blocks} * s.Sides() * kSquareSide * kColumnBytes);
    int& shares = prepared.shares;
    shares = std::clamp<int>(s.shape.sms / blocks, 1, CeilDiv(s.Sides(), PrepareWeightsParams::kWarps));
    float* largest = nullptr;
    if (conv.Converts()) {
      if (shares == 2) shares = 1;  // They would not pay for the launch that measures.
      const int channels = blocks * kSquareSide;
      largest = static_cast<float*>(conv.call.TakeWorkspace(channels * shares * sizeof(float)));
      prepared.factors = static_cast<float*>(conv.call.TakeWorkspace(channels * sizeof(float)));
      prepared.floors = static_cast<Floors*>(conv.call.TakeWorkspace(blocks * shares * sizeof(Floors)));
    }
    auto launch = [&](const char* name, const Argument& argument) -> Launch {
      return {Instance("halo/prepare_weights.cuh", name, {argument}),
              {squares, conv.groups, shares},
              {PrepareWeightsParams::kThreads},
              PrepareWeightsParams{args.kernel, largest, prepared, s}};
    };
    const Launch prepare = launch("PrepareWeightsKernel", conv.Types());
    if (conv.Converts() && shares > 1) return {launch("MeasureWeightsKernel", conv.type), prepare};
    return {prepare};
  }

  // Lowers the schedule's blocks to as many as the workspace has room for.
  Launches MergeReduced(PatchSchedule& s, int parts_per_block) {
    Require(s.Samples() <= kMostBlocks, "our kernels take at most 65535 samples one by one");
    const auto& reduced = epilogue.reduced;
    if (!reduced) return {};
    const int channels = transposed ? conv.ins : conv.outs;
    const int64_t columns = int64_t{s.Samples()} * channels;
    void* out = conv.PerChannel(epilogue.name_of_reduced, reduced->fields, channels, epilogue.per_sample);
    args.workspace =
        conv.call.TakeWorkspace(s.blocks, parts_per_block * reduced->fields * columns * sizeof(float));
    return {MergeParts(*reduced, DType::kF32, {args.workspace, s.blocks * parts_per_block, columns, out})};
  }

  Argument EpilogueOf(const Argument& share) const {
    std::vector<Argument> arguments = {share, epilogue.activation.For(conv.type), conv.call.Has("residual")};
    if (epilogue.formula) arguments.push_back(*epilogue.formula);
    return Apply(epilogue.kind, arguments);
  }

  template <typename Params>
  Launch Multiply(const KernelSource& source, const Params& params, int threads, int shared_bytes) const {
    const PatchSchedule& s = params.schedule;
    return {
        conv.ForHardware(source),      {s.blocks, s.Slices() * conv.groups, s.Samples()}, {threads}, params,
        shared_bytes + kSwizzlePeriod, {conv.TilesOf(args.in, s.shape, s.window)}};
  }
};

DataParams ParamsOf(const DataSchedule& s, const HaloDataArgs& args) {
  const int run_pitch = s.IsLine() ? Runs::kPixels : s.window.columns;
  Runs runs{!s.IsLine(), s.IsLine() ? Runs::kPixels : 0};
  runs.step = runs.rows * s.written_strides[1] + runs.columns * s.written_strides[2];
  runs.elements = int64_t{runs.step} * (s.IsLine() ? 1 : s.written[2]) * s.shape.groups * s.ChannelsWritten();
  const TileLayout left(s.window.PixelBytes(), run_pitch);
  return {{}, args, WindowIndexing(s.window), left, run_pitch * s.window.channels, runs, s};
}

Launches Narrow(Pass pass) {
  HaloCall& conv = pass.conv;
  Require(std::max(conv.ins, conv.outs) / conv.groups <= kMostNarrowChannels,
          "our kernels take at most 1024 channels");
  const HaloShape shape = conv.ShapeOf(pass.epilogue.per_sample, conv.StaticBytesOfNarrowKernels());
  DataSchedule s = conv.Scheduled([&] { return ScheduleData(shape, pass.transposed); });
  const Launches prepare = conv.Converts() ? pass.PrepareWeights(s) : Launches{};
  const Launches merge = pass.MergeReduced(s, 1);
  const int threads = s.warpgroups * kGroupThreads,
            fields = pass.epilogue.reduced ? pass.epilogue.reduced->fields : 0;
  const int bytes = std::max<int>(s.WeightBytes() + s.warpgroups * s.BytesPerWarpgroup(),
                                  threads / 32 * s.width * fields * sizeof(float));
  const KernelSource source =
      Instance(conv.Converts() ? "float32/data_loop.cuh" : "halo/data_loop.cuh", "HaloDataKernel",
               {pass.EpilogueOf(Apply("Share", {conv.Types(), s.width, s.sheets, s.warpgroups})), s.stacked,
                conv.Converts() ? "Float32DataLoop" : "HalfDataLoop", pass.prologue});
  return Joined(
      conv.Overlapping(Joined(prepare, {pass.Multiply(source, ParamsOf(s, pass.args), threads, bytes)})),
      merge);
}

// The columns that a wide layer's products may have. Each number is a kernel to compile.
std::vector<int> PixelCounts(const Pass& pass) {
  if (pass.conv.call.Device().IsHopper()) return {256, 224, 192, 128, 64};
  // Only on sm90 can a warpgroup take another's registers, and a norm's sums need more of them in float32.
  return {pass.conv.Converts() && pass.transposed && pass.epilogue.reduced ? 96 : 128, 64};
}

Launches Wide(Pass pass) {
  HaloCall& conv = pass.conv;
  const HaloShape shape = conv.ShapeOf(pass.epilogue.per_sample, kStaticBytesOfWideKernels);
  const bool joins_samples = !shape.per_sample && !pass.args.prologue.per_sample;
  WideSchedule s =
      conv.Scheduled([&] { return ScheduleWide(shape, pass.transposed, joins_samples, PixelCounts(pass)); });
  const Launches prepare = pass.PrepareWeights(s);
  const Launches merge = pass.MergeReduced(s, s.PixelShares() * kGroupThreads / 32);
  const KernelSource source = Instance("wide/wide.cuh", "WideKernel",
                                       {pass.EpilogueOf(Apply("WideShare", {conv.Types(), s.width})),
                                        s.pixels, s.batch_products, pass.prologue});
  const WideParams params{{},
                          pass.args,
                          WindowIndexing(s.window),
                          TileLayout(s.window.PixelBytes(), s.run_pitch),
                          s.WeightBytes(),
                          s.window.Room(),
                          s.WeightBytes() + s.stages * s.window.Room(),
                          s.window.Room(sizeof(float)),
                          s};
  return Joined(
      conv.Overlapping(Joined(prepare, {pass.Multiply(source, params, kWideThreads, s.SharedBytes())})),
      merge);
}

using Family = Launches (*)(Pass);

template <Family kFamily, bool kTransposed, bool kHasPrologue>
Launches Convolve(Call& call) {
  const std::string read = kTransposed ? "y" : "x";
  HaloCall conv(call, read);
  const Shape& written = kTransposed ? conv.x : conv.y;
  const int channels = written.back();
  HaloDataArgs args{call.Take(read, conv.type, kTransposed ? conv.y : conv.x), conv.TakeWeights(call),
                    call.Take(kTransposed ? "x" : "y", conv.result_type, written)};
  const Argument prologue = conv.TakeWindowPrologue<kHasPrologue>(args.prologue);
  const bool measures = call.Has("moments");
  Epilogue epilogue{From("halo/data_forward.cuh", measures ? "WithMoments" : "Pointwise"),
                    call.GetActivation("activation", Call::Operands::kTaken),
                    IsPerSample(call, "moments") || IsPerSample(call, "operands"),
                    measures ? std::optional(Reduced::Moments(conv.type)) : std::nullopt, "moments"};
  args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {channels});
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {channels});
  args.residual = call.TakeIfGiven("residual", conv.type, written);
  args.alpha = epilogue.activation.alpha;
  if (const int count = epilogue.activation.operands) {
    args.operands = conv.PerChannel("operands", count, channels, epilogue.per_sample);
  }
  return kFamily({conv, kTransposed, args, prologue, epilogue});
}

Launches NormedFprop(Call& call) {
  constexpr int kMostVectors = 4;  // They are in static shared memory.
  HaloCall conv(call, "x");
  conv.keeps_pixels_whole = true;
  HaloDataArgs args{call.Take("x", conv.type, conv.x), conv.TakeWeights(call),
                    call.Take("y", conv.type, conv.y)};
  args.unnormed = call.TakeIfGiven("unnormed", conv.type, conv.y);
  const int vectors = call.Number("formula_vectors");
  Require(vectors <= kMostVectors, "our kernels take a norm with at most four parameters");
  if (vectors) args.operands = conv.PerChannel("vectors", vectors, conv.outs, false);
  Epilogue epilogue{From("halo/data_channel_norm.cuh", "WithChannelNorm"), call.GetActivation(), false};
  epilogue.formula = Apply(call.GetCode("formula"), {DType::kF32});
  args.alpha = epilogue.activation.alpha;
  return Narrow({conv, false, args, conv.WithBorder("NoPrologue"), epilogue});
}

// Of a dgrad that goes on through what made its convolution's input.
HaloDataArgs TakeBackward(HaloCall& conv) {
  Call& call = conv.call;
  HaloDataArgs args{call.Take("y", conv.type, conv.y), conv.TakeWeights(call),
                    call.Take("dx", conv.result_type, conv.x)};
  args.source = call.Take("x", conv.type, conv.x);
  if (!call.Has("vectors")) args.residual = call.TakeIfGiven("residual", conv.type, conv.x);
  return args;
}

template <Family kFamily>
Launches BackThroughPrologue(Call& call) {
  HaloCall conv(call, "y");
  HaloDataArgs args = TakeBackward(conv);
  const Activation activation = conv.TakePrologue(args.prologue);
  const Epilogue epilogue =
      call.Has("vectors")
          ? Epilogue{From("halo/data_backward.cuh", "WithNormSums"), activation, args.prologue.per_sample,
                     Reduced::Sums(conv.type, kNormSums + activation.operands), "sums"}
          : Epilogue{From("halo/data_backward.cuh", "ThroughActivation"), activation, false};
  return kFamily({conv, true, args, conv.WithBorder("NoPrologue"), epilogue});
}

template <Family kFamily>
Launches SummingDgrad(Call& call) {
  HaloCall conv(call, "y");
  Require(!call.Has("vectors"),
          "our kernels give a norm's sums only with the gradient of its activation's result");
  HaloDataArgs args = TakeBackward(conv);
  const Activation activation = conv.TakePrologue(args.prologue);
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {conv.ins});
  return kFamily(
      {conv,
       true,
       args,
       conv.WithBorder("NoPrologue"),
       {From("halo/data_backward.cuh", "WithSums"), activation, false, Reduced::Sums(conv.type, 1), "sums"}});
}

}  // namespace

std::vector<Kernel> HaloDataKernels() {
  return {{"dense_fprop", "halo", Convolve<Narrow, false, false>},
          {"dense_fprop", "wide", Convolve<Wide, false, false>},
          {"dense_dgrad", "halo", Convolve<Narrow, true, false>},
          {"dense_dgrad", "wide", Convolve<Wide, true, false>},
          {"normed_fprop", "halo", NormedFprop},
          {"prologue_fprop", "halo", Convolve<Narrow, false, true>},
          {"prologue_fprop", "wide", Convolve<Wide, false, true>},
          {"prologue_dgrad", "halo", BackThroughPrologue<Narrow>},
          {"prologue_dgrad", "wide", BackThroughPrologue<Wide>},
          {"summing_dgrad", "halo", SummingDgrad<Narrow>},
          {"summing_dgrad", "wide", SummingDgrad<Wide>}};
}

}  // namespace jcc
