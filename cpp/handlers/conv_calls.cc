// The calls of our kernels for tensor cores.
#include "handlers/call.h"
#include "kernels/conv/gram_backward.h"

namespace jcc {
namespace {

Launcher Gram(Call& call) {
  const Array& x = call.Leading("x", 2);
  const int64_t ins = x.shape.back(), outs = call.Leading("g", 2).shape.back();
  if (call.Number("architecture") < kGramLeastArchitecture)
    throw Unsupported("this GPU has no tensor cores for bfloat16");
  if (x.type != DType::kBF16 || call.Number("groups") != 1 || ins % kGramChannelMultiple ||
      outs % kGramChannelMultiple || ins + outs >= 1 << 28) {
    throw Unsupported("the kernel takes one group of bfloat16, with channels in multiples of 8");
  }
  Shape wide = x.shape;
  wide.back() = outs;
  return Bound(
      GramBackward,
      GramBackwardArgs{Product(x.shape) / ins, static_cast<int>(ins), static_cast<int>(outs),
                       call.Take("g", x.type, wide), call.Take("x", x.type, x.shape),
                       call.Take("matrix", x.type, {outs + 2 * ins, ins}),
                       call.Take<float>("shift", DType::kF32, {ins}), call.Take("dx", x.type, x.shape)});
}

}  // namespace

std::vector<Kernel> ConvKernels() { return {{"gram_backward", "", Gram}}; }

}  // namespace jcc
