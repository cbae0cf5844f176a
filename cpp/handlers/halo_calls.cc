// The calls of the kernels under halo/, for a convolution with or without a prologue.
#include "handlers/dense_conv.h"
#include "kernels/halo/halo.h"
#include "kernels/norm/norm.h"

namespace jcc {
namespace {

constexpr int kMostGroupChannels = 1024;

bool IsPerSample(const Call& call, const std::string& name) {
  return call.Has(name) && call.Find(name).shape.size() == 3;
}

// Every launch is checked anew, and a schedule takes longer to find than some kernels take to run.
template <typename Find>
auto Remembered(const HaloShape& shape, bool transposed, Find find) {
  thread_local std::map<std::vector<int>, decltype(find())> known;
  std::vector<int> key = {static_cast<int>(shape.type),
                          shape.batch,
                          shape.groups,
                          shape.ins,
                          shape.outs,
                          shape.per_sample,
                          shape.cores,
                          transposed};
  for (const WindowAxis& a : shape.axes) {
    key.insert(key.end(), {a.input, a.output, a.kernel, a.stride, a.before, a.dilation});
  }
  auto found = known.find(key);
  if (found == known.end()) found = known.emplace(key, find()).first;
  Require(found->second.has_value(), "our kernels need the kernel and a few windows to fit in shared memory");
  return *found->second;
}

class HaloCall : public DenseConv {
 public:
  explicit HaloCall(Call& call) : DenseConv(call), call_(call) {
    const int multiple = groups > 1 ? kTermsPerProduct : kHopperChannelMultiple;
    Require(ins / groups % multiple == 0 && outs / groups % multiple == 0,
            "our kernels take groups with channels in multiples of 16");
    Require(std::max(ins, outs) / groups <= kMostGroupChannels, "our kernels take at most 1024 channels");
  }

  void* Image(const std::string& name, const Shape& shape) { return call_.TakeIfGiven(name, type, shape); }

  Activation CommonActivation(const std::string& prefix = "") const {
    const Activation activation = call_.GetActivation(prefix);
    Require(IsCommon(activation.kind), "our kernels fuse only relu, relu6, leaky_relu and silu");
    return activation;
  }

  float* PerChannel(const std::string& name, int rows, int channels) {
    const Shape shape = IsPerSample(call_, name) ? Shape{rows, batch, channels} : Shape{rows, channels};
    return call_.TakeIfGiven<float>(name, DType::kF32, shape);
  }

  Prologue TakePrologue() {
    return {PerChannel("vectors", kVectorRows, ins), IsPerSample(call_, "vectors"),
            CommonActivation("prologue_")};
  }

  // `reduced` names the result, if the call has it, that gets so many `fields` for each channel written.
  DataSchedule ForData(bool transposed, HaloDataArgs& args, const std::string& reduced, int fields) {
    const HaloShape shape = ShapeOf(IsPerSample(call_, reduced));
    DataSchedule schedule = Remembered(shape, transposed, [&] { return ScheduleData(shape, transposed); });
    Require(schedule.Samples() <= kMostBlocks, "our kernels take at most 65535 samples one by one");
    if (call_.Has(reduced)) {
      args.reduced = PerChannel(reduced, fields, transposed ? ins : outs);
      args.workspace =
          call_.TakeWorkspace(schedule.blocks, Product(call_.Find(reduced).shape) * sizeof(float));
    }
    call_.expected_cycles = schedule.cycles;
    return schedule;
  }

  FilterSchedule ForFilter(HaloFilterArgs& args) {
    const HaloShape shape = ShapeOf(false);
    FilterSchedule schedule = Remembered(shape, false, [&] { return ScheduleFilter(shape); });
    args.workspace = static_cast<float*>(call_.TakeWorkspace(schedule.blocks, schedule.PartBytes()));
    call_.expected_cycles = schedule.cycles;
    return schedule;
  }

 private:
  HaloShape ShapeOf(bool per_sample) const {
    HaloShape shape{type,         batch,         groups,
                    ins / groups, outs / groups, {axes[0], axes[1], axes[2]},
                    per_sample,   call_.Cores()};
    if (!IsPointwise()) return shape;
    // One long line fills the patches best.
    if (!per_sample && !IsPerSample(call_, "vectors")) shape.batch = 1;
    const int pixels = Product(x) / ins / shape.batch;
    shape.axes[0] = shape.axes[1] = {1, 1, 1, 1, 0, 1};
    shape.axes[2] = {pixels, pixels, 1, 1, 0, 1};
    return shape;
  }

  Call& call_;
};

template <bool kTransposed, bool kHasPrologue>
Launcher Convolve(Call& call) {
  HaloCall conv(call);
  Require(!call.Flag("wide"), "our kernels give a wider type only for wgrad");
  const Shape &read = kTransposed ? conv.y : conv.x, &written = kTransposed ? conv.x : conv.y;
  HaloDataArgs args{call.Take(kTransposed ? "y" : "x", conv.type, read), call.Take("w", conv.type, conv.w),
                    call.Take(kTransposed ? "x" : "y", conv.type, written)};
  if (kHasPrologue) args.prologue = conv.TakePrologue();
  args.scale = call.TakeIfGiven<float>("scale", DType::kF32, {written.back()});
  args.shift = call.TakeIfGiven<float>("bias", DType::kF32, {written.back()});
  args.residual = conv.Image("residual", written);
  args.activation = conv.CommonActivation();
  const DataSchedule schedule = conv.ForData(kTransposed, args, "moments", kMomentFields);
  return Bound(call.Has("moments") ? HaloConvolveWithMoments : HaloConvolve, schedule, args);
}

Launcher BackThroughPrologue(Call& call) {
  HaloCall conv(call);
  HaloDataArgs args{call.Take("y", conv.type, conv.y), call.Take("w", conv.type, conv.w),
                    call.Take("dx", conv.type, conv.x), conv.TakePrologue(),
                    call.Take("x", conv.type, conv.x)};
  const bool normalises = call.Has("vectors");
  if (normalises != call.Has("sums") || args.prologue.per_sample != IsPerSample(call, "sums")) {
    throw std::runtime_error("the sums must be given with the vectors, and for as many samples");
  }
  if (!normalises) args.residual = conv.Image("residual", conv.x);
  const DataSchedule schedule = conv.ForData(true, args, "sums", kNormSums);
  return Bound(normalises ? HaloWithNormSums : HaloThroughActivation, schedule, args);
}

template <bool kHasPrologue>
Launcher FilterGradient(Call& call) {
  HaloCall conv(call);
  HaloFilterArgs args{call.Take("x", conv.type, conv.x), call.Take("y", conv.type, conv.y)};
  if (kHasPrologue) args.prologue = conv.TakePrologue();
  args.wide = call.Flag("wide");
  args.dw = call.Take("w", args.wide ? DType::kF32 : conv.type, conv.w);
  args.dy_sums = call.TakeIfGiven<float>("bias", DType::kF32, {conv.outs});
  const FilterSchedule schedule = conv.ForFilter(args);
  return Bound(HaloFilterGradient, schedule, args);
}

}  // namespace

std::vector<Kernel> HaloKernels() {
  return {{"dense_fprop", "halo", Convolve<false, false>}, {"dense_dgrad", "halo", Convolve<true, false>},
          {"dense_wgrad", "halo", FilterGradient<false>},  {"prologue_fprop", "halo", Convolve<false, true>},
          {"prologue_dgrad", "halo", BackThroughPrologue}, {"prologue_wgrad", "halo", FilterGradient<true>}};
}

}  // namespace jcc
