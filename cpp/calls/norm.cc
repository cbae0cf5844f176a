// The calls of a norm and of a gate after it.
#include <numeric>

#include "calls/call.h"
#include "kernels/norm/args.h"

namespace jcc {
namespace {

constexpr int kAccessBytes = 16, kLeastLanes = 4, kMostLanes = 32;
constexpr int64_t kCachedBytes = 16 << 20;
constexpr double kFullEnough = 0.85;

// How many pixels make a row of whole wide accesses, if that divides the pixels.
int PixelsPerRow(int64_t pixels, int64_t channels, int itemsize) {
  const int wide = kAccessBytes / itemsize, needed = wide / std::gcd<int64_t>(wide, channels);
  return pixels % needed ? 1 : needed;
}

// Sets the rows and the columns, for so many pixels in each matrix, and shares them among blocks.
Tiling Divide(NormArgs& args, int itemsize, int64_t pixels, bool masked, int sms) {
  // A thread's columns share one value of the mask.
  const int pixels_per_row = masked ? 1 : PixelsPerRow(pixels, args.channels, itemsize);
  const int access_bytes = masked && !args.mask_per_row ? itemsize : kAccessBytes;
  args.rows = pixels / pixels_per_row;
  args.columns = args.channels * pixels_per_row;
  Tiling tiling = Tiling::Across(args.columns, itemsize, access_bytes, kMostLanes);

  const int64_t resident = int64_t{sms} * kResidentBlocks;
  // A small batch is mostly launches. If narrow blocks of whole samples fill the GPU, no merge is needed.
  if (args.samples * pixels * args.channels * itemsize <= kCachedBytes) {
    for (Tiling narrow = tiling; narrow.lanes >= kLeastLanes; narrow.lanes /= 2) {
      if (narrow.BlocksAcross(args.columns) * args.samples >= sms) return narrow;
    }
  }
  const int64_t tiles = CeilDiv(args.rows, tiling.BlockRows() * kRowsInFlight);
  tiling.blocks = std::min<int64_t>(tiles, tiling.BlocksDown(args.columns, resident / args.samples));
  // Whole samples seldom fill one wave, so they are cut finer until the last wave is nearly full.
  auto fullness = [&] {
    const int64_t total = tiling.BlocksAcross(args.columns) * args.samples * tiling.blocks;
    return 1.0 * total / (CeilDiv(total, resident) * resident);
  };
  while (args.samples > 1 && tiling.blocks < tiles && fullness() < kFullEnough) ++tiling.blocks;
  return tiling;
}

// The arguments that all of these kernels share, and the arrays' shapes.
class NormCall {
 public:
  NormCall(Call& call, bool sums_per_sample = false)
      : call_(call), type_(call.Leading("x", 2).type), image_(call.Find("x").shape) {
    args.channels = image_.back();
    args.per_sample = call.Flag("per_sample");
    const int64_t samples = args.per_sample || sums_per_sample || call.Has("gate") ? image_.front() : 1;
    if (samples > kMostBlocks) throw Unsupported("our kernels take at most 65535 samples one by one");
    if (args.channels >= 1 << 27) throw Unsupported("our kernels take fewer than 2^27 channels");
    args.samples = samples;
    args.x = Image("x");
    if (call.Has("mask")) {
      Shape shape = image_;
      args.mask_per_row = call.Find("mask").shape != shape;
      if (args.mask_per_row) shape.back() = 1;
      args.mask = call.Take<bool>("mask", DType::kBool, shape);
    }
    tiling_ = Divide(args, ItemSize(type_), Product(image_) / args.channels / samples, call.Has("mask"),
                     call.Sms());
    arguments = {type_, tiling_.width};
  }

  void* Image(const std::string& name) { return call_.Take(name, type_, image_); }
  void* ImageIfGiven(const std::string& name) { return call_.Has(name) ? Image(name) : nullptr; }

  void* PerChannel(const std::string& name, int64_t rows, bool per_sample) {
    const Shape shape = per_sample ? Shape{rows, image_.front(), args.channels} : Shape{rows, args.channels};
    return call_.Take(name, AccumulatorType(type_), shape);
  }

  // Returns how many operands the activation has.
  int TakeVectorsAndActivation(Call::Operands operands = Call::Operands::kTaken,
                               int norm_rows = kVectorRows) {
    const Activation activation = call_.GetActivation("activation", operands);
    args.vectors = PerChannel("vectors", norm_rows + activation.operands, args.per_sample);
    args.alpha = activation.alpha;
    arguments.push_back(activation.For(type_));
    return activation.operands;
  }

  // The same where no norm precedes the activation.
  int TakeActivationAlone() {
    const int operands = TakeVectorsAndActivation(Call::Operands::kTaken, 0);
    if (operands == 0) throw Unsupported("this kernel takes only an activation with operands");
    return operands;
  }

  Launch Run(const std::string& header, const std::string& kernel) const {
    return {Instance(header, kernel, arguments), tiling_.Grid(args.columns, args.samples), tiling_.Block(),
            args};
  }

  // The same for a kernel that reduces into the result of this name.
  Launches Reduce(const std::string& header, const std::string& kernel, const std::string& name,
                  const Reduced& reduced, bool per_sample) {
    const DType wide = AccumulatorType(type_);
    args.reduced = PerChannel(name, reduced.fields, per_sample);
    args.workspace =
        call_.TakeWorkspace(tiling_.blocks, reduced.fields * args.samples * args.columns * ItemSize(wide));
    const int parts = tiling_.blocks * (args.columns / args.channels);
    if (parts == 1) return {Run(header, kernel)};
    return {Run(header, kernel),
            MergeParts(reduced, wide, {args.workspace, parts, args.samples * args.channels, args.reduced})};
  }

  Reduced Moments() const { return Reduced::Moments(type_); }
  Reduced Sums(int count) const { return Reduced::Sums(type_, count); }

  NormArgs args{};
  std::vector<Argument> arguments;  // Of the kernel's template.

 private:
  Call& call_;
  DType type_;
  Shape image_;
  Tiling tiling_;
};

Launches Statistics(Call& call) {
  NormCall norm(call);
  norm.arguments.push_back(call.Flag("mask_multiplies"));
  return norm.Reduce("norm/forward.cuh", "NormStatisticsKernel", "moments", norm.Moments(),
                     norm.args.per_sample);
}

Launches Normalise(Call& call) {
  NormCall norm(call);
  norm.TakeVectorsAndActivation();
  norm.args.residual = norm.ImageIfGiven("residual");
  if (call.Has("gate")) norm.args.gate = norm.PerChannel("gate", 1, true);
  norm.args.out = norm.Image("y");
  return {norm.Run("norm/forward.cuh", "NormApplyKernel")};
}

Launches BackwardReduce(Call& call) {
  NormCall norm(call);
  const int operands = norm.TakeVectorsAndActivation();
  norm.arguments.push_back(call.Flag("inplace"));
  norm.args.dy = norm.Image("dy");
  norm.args.residual = norm.ImageIfGiven("residual");
  norm.args.out = norm.ImageIfGiven("g");
  return norm.Reduce("norm/backward.cuh", "NormBackwardReduceKernel", "sums", norm.Sums(kNormSums + operands),
                     norm.args.per_sample);
}

Launches BackwardApply(Call& call) {
  NormCall norm(call);
  norm.TakeVectorsAndActivation();
  norm.arguments.insert(norm.arguments.end(), {call.Flag("inplace"), call.Has("skip")});
  norm.args.dy = norm.Image("dy");
  norm.args.correction = norm.PerChannel("correction", kCorrectionRows, norm.args.per_sample);
  if (call.Has("gate")) norm.args.gate = norm.PerChannel("gate", 2, true);
  if (!call.Has("gate")) norm.args.skip = norm.ImageIfGiven("skip");
  norm.args.out = norm.Image("dx");
  return {norm.Run("norm/backward.cuh", "NormBackwardApplyKernel")};
}

Launches Activate(Call& call) {
  NormCall norm(call);
  norm.TakeActivationAlone();
  norm.args.out = norm.Image("y");
  return {norm.Run("norm/learned_activation.cuh", "ActivateKernel")};
}

Launches ActivateBackward(Call& call) {
  NormCall norm(call);
  const int operands = norm.TakeActivationAlone();
  norm.arguments.push_back(call.Has("skip"));
  norm.args.dy = norm.Image("dy");
  norm.args.skip = norm.ImageIfGiven("skip");
  norm.args.out = norm.Image("dx");
  return norm.Reduce("norm/learned_activation.cuh", "ActivateBackwardKernel", "sums", norm.Sums(1 + operands),
                     norm.args.per_sample);
}

Launches Squeeze(Call& call) {
  NormCall norm(call, true);
  norm.TakeVectorsAndActivation(Call::Operands::kRefused);
  return norm.Reduce("norm/gate.cuh", "GateSqueezeKernel", "sums", norm.Sums(1), true);
}

Launches GateBackward(Call& call) {
  NormCall norm(call, true);
  norm.TakeVectorsAndActivation(Call::Operands::kRefused);
  norm.args.dy = norm.Image("dy");
  return norm.Reduce("norm/gate.cuh", "GateBackwardReduceKernel", "sums", norm.Sums(kGateSums), true);
}

}  // namespace

std::vector<Kernel> NormKernels() {
  return {{"norm_statistics", "", Statistics},
          {"norm_apply", "", Normalise},
          {"norm_backward_reduce", "", BackwardReduce},
          {"norm_backward_apply", "", BackwardApply},
          {"activate", "", Activate},
          {"activate_backward", "", ActivateBackward},
          {"gate_squeeze", "", Squeeze},
          {"gate_backward_reduce", "", GateBackward}};
}

}  // namespace jcc
