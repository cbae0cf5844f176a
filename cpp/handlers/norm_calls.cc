// The calls of a norm and of a gate after it.
#include "handlers/call.h"
#include "kernels/norm/norm.h"

namespace jcc {
namespace {

// The arguments that all of these kernels share, and the arrays' shapes.
class NormCall {
 public:
  NormCall(Call& call, bool sums_per_sample = false) : call_(call), image_(call.Leading("x", 2).shape) {
    args.type = call.Find("x").type;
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
    DivideNorm(args, Product(image_) / args.channels / samples, call.Has("mask"), call.Cores());
  }

  void* Image(const std::string& name) { return call_.Take(name, args.type, image_); }
  void* ImageIfGiven(const std::string& name) { return call_.Has(name) ? Image(name) : nullptr; }

  void* PerChannel(const std::string& name, int64_t rows, bool per_sample) {
    const Shape shape = per_sample ? Shape{rows, image_.front(), args.channels} : Shape{rows, args.channels};
    return call_.Take(name, AccumulatorType(args.type), shape);
  }

  void TakeVectorsAndActivation() {
    args.vectors = PerChannel("vectors", kVectorRows, args.per_sample);
    args.activation = call_.GetActivation();
  }

  void TakeReduced(const std::string& name, int fields, bool per_sample) {
    args.reduced = PerChannel(name, fields, per_sample);
    args.workspace = call_.TakeWorkspace(args.tiling.blocks, args.PartBytes(fields));
  }

  NormArgs args{};

 private:
  Call& call_;
  Shape image_;
};

Launcher Statistics(Call& call) {
  NormCall norm(call);
  norm.TakeReduced("moments", kMomentFields, norm.args.per_sample);
  return Bound(NormStatistics, norm.args);
}

Launcher Apply(Call& call) {
  NormCall norm(call);
  norm.TakeVectorsAndActivation();
  norm.args.residual = norm.ImageIfGiven("residual");
  if (call.Has("gate")) norm.args.gate = norm.PerChannel("gate", 1, true);
  norm.args.out = norm.Image("y");
  return Bound(NormApply, norm.args);
}

Launcher BackwardReduce(Call& call) {
  NormCall norm(call);
  norm.TakeVectorsAndActivation();
  norm.args.inplace = call.Flag("inplace");
  norm.args.dy = norm.Image("dy");
  norm.args.residual = norm.ImageIfGiven("residual");
  norm.args.out = norm.ImageIfGiven("g");
  norm.TakeReduced("sums", kNormSums, norm.args.per_sample);
  return Bound(NormBackwardReduce, norm.args);
}

Launcher BackwardApply(Call& call) {
  NormCall norm(call);
  norm.TakeVectorsAndActivation();
  norm.args.inplace = call.Flag("inplace");
  norm.args.dy = norm.Image("dy");
  norm.args.correction = norm.PerChannel("correction", kCorrectionRows, norm.args.per_sample);
  if (call.Has("gate")) norm.args.gate = norm.PerChannel("gate", 2, true);
  if (!call.Has("gate")) norm.args.skip = norm.ImageIfGiven("skip");
  norm.args.out = norm.Image("dx");
  return Bound(NormBackwardApply, norm.args);
}

Launcher Squeeze(Call& call) {
  NormCall norm(call, true);
  norm.TakeVectorsAndActivation();
  norm.TakeReduced("sums", 1, true);
  return Bound(GateSqueeze, norm.args);
}

Launcher GateBackward(Call& call) {
  NormCall norm(call, true);
  norm.TakeVectorsAndActivation();
  norm.args.dy = norm.Image("dy");
  norm.TakeReduced("sums", kGateSums, true);
  return Bound(GateBackwardReduce, norm.args);
}

}  // namespace

std::vector<Kernel> NormKernels() {
  return {{"norm_statistics", "", Statistics},
          {"norm_apply", "", Apply},
          {"norm_backward_reduce", "", BackwardReduce},
          {"norm_backward_apply", "", BackwardApply},
          {"gate_squeeze", "", Squeeze},
          {"gate_backward_reduce", "", GateBackward}};
}

}  // namespace jcc
