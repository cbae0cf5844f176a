// A call to one of our kernels, as Python asks about it while compiling and as XLA makes it.
//
// One function for each kernel declares the operands and results, applies the kernel's limits and sizes its
// workspace. It runs on both occasions, so nothing is launched on arrays that it has not checked.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/common/launch.h"

namespace jcc {

using Shape = std::vector<int64_t>;

// The call is well formed, but beyond this kernel's limits. Any other exception is a fault in the caller.
struct Unsupported : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Array {
  std::string name;
  DType type;
  Shape shape;
  void* data = nullptr;  // Null while compiling.
};

int64_t Product(const Shape& shape);
DType TypeNamed(const std::string& name);

class Call {
 public:
  // Every setting is a list of numbers.
  using Settings = std::function<std::vector<double>(const std::string& name)>;

  // `arrays` are the operands and the results. While compiling, `workspace_bytes` is the user's limit.
  Call(std::vector<Array> arrays, Settings settings, int64_t workspace_bytes, void* workspace = nullptr);

  bool Has(const std::string& name) const;
  const Array& Find(const std::string& name) const;

  // An array of floats, whose type and shape the others are declared by.
  const Array& Leading(const std::string& name, size_t least_rank) const;

  // The memory of an array, which must have this type and shape.
  template <typename T = void>
  T* Take(const std::string& name, DType type, const Shape& shape) {
    return static_cast<T*>(Checked(name, type, shape));
  }

  // The same, or null if the call leaves the array out.
  template <typename T = void>
  T* TakeIfGiven(const std::string& name, DType type, const Shape& shape) {
    return Has(name) ? Take<T>(name, type, shape) : nullptr;
  }

  // The workspace of a reduction. Lowers `parts` to as many as it holds.
  void* TakeWorkspace(int& parts, int64_t part_bytes);
  int64_t WorkspaceTaken() const { return workspace_taken_; }

  // Throws if the call has an array that the kernel did not take.
  void CheckAllTaken() const;

  double Number(const std::string& name) const { return settings_(name).at(0); }
  bool Flag(const std::string& name) const { return Number(name) != 0; }
  int Cores() const { return Number("cores"); }
  Activation GetActivation(const std::string& prefix = "") const;

  // Fills in the last of three axes from the setting "axes", and returns how many there are.
  int GetAxes(WindowAxis (&axes)[3]) const;

  double expected_cycles = 0;  // Set by a kernel that has a model of its arithmetic.

 private:
  void* Checked(const std::string& name, DType type, const Shape& shape);

  std::vector<Array> arrays_;
  std::vector<bool> taken_;
  Settings settings_;
  int64_t workspace_bytes_, workspace_taken_ = 0;
  void* workspace_;
};

// (batch, the inputs or outputs along the last `rank` axes, channels)
Shape ImageShape(int64_t batch, const WindowAxis (&axes)[3], int rank, int WindowAxis::* size,
                 int64_t channels);

using Launcher = std::function<cudaError_t(cudaStream_t)>;

struct Kernel {
  std::string name;           // That of the custom call.
  std::string configuration;  // Of kernels with the same name, the first is preferred.
  Launcher (*declare)(Call&);
};

// Checks a call, and returns what launches it.
Launcher Prepare(const std::string& name, const std::string& configuration, Call& call);

const std::vector<Kernel>& AllKernels();
std::vector<Kernel> DepthwiseKernels();
std::vector<Kernel> HaloKernels();
std::vector<Kernel> NormKernels();
std::vector<Kernel> PoolKernels();
std::vector<Kernel> ProductKernels();
std::vector<Kernel> TrialKernels();

template <typename... Args>
Launcher Bound(cudaError_t (*launch)(cudaStream_t, const Args&...), const Args&... args) {
  return [=](cudaStream_t stream) { return launch(stream, args...); };
}

}  // namespace jcc
