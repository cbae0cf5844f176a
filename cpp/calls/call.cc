#include "calls/call.h"

#include <cmath>
#include <numeric>

namespace jcc {
namespace {

constexpr int kWorkspaceAlignment = 256;

// In the order of DType.
const std::vector<std::string> kTypeNames = {"float16", "bfloat16", "float32", "float64",
                                             "bool",    "uint8",    "uint32"};

std::string Describe(DType type, const Shape& shape) {
  std::string text = kTypeNames[static_cast<int>(type)] + "[";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? "," : "") + std::to_string(shape[i]);
  return text + "]";
}

}  // namespace

int64_t Product(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

DType TypeNamed(const std::string& name) {
  const auto found = std::find(kTypeNames.begin(), kTypeNames.end(), name);
  if (found == kTypeNames.end()) throw Unsupported("no kernel takes " + name);
  return static_cast<DType>(found - kTypeNames.begin());
}

Call::Call(std::vector<Array> arrays, Settings settings, Lasting& lasting, int64_t workspace_bytes,
           void* workspace)
    : arrays_(std::move(arrays)),
      taken_(arrays_.size()),
      settings_(std::move(settings)),
      lasting_(lasting),
      workspace_bytes_(workspace_bytes),
      workspace_(workspace) {}

bool Call::Has(const std::string& name) const {
  return std::any_of(arrays_.begin(), arrays_.end(), [&](const Array& array) { return array.name == name; });
}

const Array& Call::Find(const std::string& name) const {
  for (const Array& array : arrays_) {
    if (array.name == name) return array;
  }
  throw std::runtime_error("the call lacks " + name);
}

const Array& Call::Leading(const std::string& name, size_t least_rank) const {
  const Array& array = Find(name);
  if (array.type > DType::kF64 || array.shape.size() < least_rank || Product(array.shape) == 0) {
    throw std::runtime_error(name + " cannot be " + Describe(array.type, array.shape));
  }
  return array;
}

void* Call::Checked(const std::string& name, DType type, const Shape& shape) {
  const Array& array = Find(name);
  if (array.type != type || array.shape != shape) {
    throw std::runtime_error(name + " must be " + Describe(type, shape) + ", not " +
                             Describe(array.type, array.shape));
  }
  taken_[&array - arrays_.data()] = true;
  return array.data;
}

void* Call::TakeWorkspace(int64_t bytes) {
  int parts = 1;
  return bytes ? TakeWorkspace(parts, CeilDiv(bytes, kWorkspaceAlignment) * kWorkspaceAlignment) : nullptr;
}

void* Call::TakeWorkspace(int& parts, int64_t part_bytes) {
  const int64_t start = workspace_taken_, left = workspace_bytes_ - start;
  if (part_bytes > left) {
    throw Unsupported("the kernel needs a workspace of " + std::to_string(start + part_bytes) +
                      " bytes, over workspace_limit_mb");
  }
  parts = std::min<int64_t>(parts, left / part_bytes);
  workspace_taken_ += parts * part_bytes;
  return workspace_ ? static_cast<char*>(workspace_) + start : nullptr;
}

void Call::CheckAllTaken() const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (!taken_[i]) throw std::runtime_error("the kernel takes no " + arrays_[i].name);
  }
}

Argument Call::GetCode(const std::string& setting) const {
  return {settings_.text(setting), {settings_.text(setting + "_source")}};
}

Activation Call::GetActivation(const std::string& setting, Operands operands) const {
  constexpr int kMostOperands = 3;
  const int count = Number(setting + "_operands");
  if (count > (operands == Operands::kTaken ? kMostOperands : 0)) {
    throw Unsupported("the kernel has no room for " + std::to_string(count) + " operands of an activation");
  }
  return {GetCode(setting), count, Number(setting + "_alpha")};
}

int Call::GetAxes(WindowAxis (&axes)[3]) const {
  constexpr int kFields = 6;
  const std::vector<double> numbers = settings_.numbers("axes");
  const int rank = numbers.size() / kFields;
  if (numbers.size() % kFields || rank < 1 || rank > 3)
    throw std::runtime_error("the call needs 1 to 3 axes");
  if (std::any_of(numbers.begin(), numbers.end(), [](double n) { return std::abs(n) >= 1 << 30; })) {
    throw Unsupported("our kernels need sizes, strides and padding below 2^30");
  }
  std::fill(axes, axes + 3, WindowAxis{1, 1, 1, 1, 0, 1});
  for (int i = 0; i < rank; ++i) {
    auto field = [&](int index) { return static_cast<int>(numbers[i * kFields + index]); };
    if (std::min({field(0), field(1), field(2), field(3), field(5)}) < 1)
      throw std::runtime_error("an axis is empty");
    axes[3 - rank + i] = {field(0), field(1), field(2), field(3), field(4), field(5)};
  }
  return rank;
}

Shape ImageShape(int64_t batch, const WindowAxis (&axes)[3], int rank, int WindowAxis::* size,
                 int64_t channels) {
  Shape shape = {batch};
  for (int i = 3 - rank; i < 3; ++i) shape.push_back(axes[i].*size);
  shape.push_back(channels);
  return shape;
}

const std::vector<Kernel>& AllKernels() {
  static const std::vector<Kernel> all = [] {
    std::vector<Kernel> kernels;
    for (const auto& family : {ProductKernels(), DirectKernels(), HaloDataKernels(), HaloFilterKernels(),
                               SlidingKernels(), StripsKernels(), NormKernels(), ChannelNormKernels(),
                               PoolKernels(), BoxSumKernels(), ResampleKernels(), ConcatenatedNormKernels(),
                               ElementwiseKernels(), MendKernels(), ParameterKernels(), TrialKernels()}) {
      kernels.insert(kernels.end(), family.begin(), family.end());
    }
    return kernels;
  }();
  return all;
}

Launches Declare(const std::string& name, const std::string& configuration, Call& call) {
  for (const Kernel& kernel : AllKernels()) {
    if (kernel.name != name || kernel.configuration != configuration) continue;
    Launches launches = kernel.declare(call);
    call.CheckAllTaken();
    return launches;
  }
  throw Unsupported("we have no kernel " + name + " " + configuration);
}

}  // namespace jcc
