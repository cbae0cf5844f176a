// A call to one of our kernels, as Python asks about it while compiling and as XLA makes it.
//
// One function for each kernel declares the operands and results, applies the kernel's limits, sizes its
// workspace and gives the launches. It runs on both occasions, so nothing is launched on arrays that it has
// not checked. Nothing in this folder knows JAX or XLA.
#pragma once

#include <any>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "calls/tiling.h"
#include "driver/driver.h"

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

struct Settings {
  std::function<std::vector<double>(const std::string& name)> numbers;
  std::function<std::string(const std::string& name)> text;
};

// What stays the same from one launch of a compiled call to the next.
struct Lasting {
  Limits limits;
  std::any schedule = {};
};

int64_t Product(const Shape& shape);
DType TypeNamed(const std::string& name);

class Call {
 public:
  // `arrays` are the operands and the results. While compiling, `workspace_bytes` is the user's limit.
  Call(std::vector<Array> arrays, Settings settings, Lasting& lasting, int64_t workspace_bytes,
       void* workspace = nullptr);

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

  // So many further bytes of the workspace.
  void* TakeWorkspace(int64_t bytes);

  // The rest, for a reduction. Lowers `parts` to as many as it holds.
  void* TakeWorkspace(int& parts, int64_t part_bytes);
  int64_t WorkspaceTaken() const { return workspace_taken_; }

  // Throws if the call has an array that the kernel did not take.
  void CheckAllTaken() const;

  double Number(const std::string& name) const { return settings_.numbers(name).at(0); }
  std::vector<double> Numbers(const std::string& name) const { return settings_.numbers(name); }
  bool Flag(const std::string& name) const { return Number(name) != 0; }

  // The SMs are those that the call was planned for, since its workspace depends on them.
  int Sms() const { return Number("sms"); }
  const Limits& Device() const { return lasting_.limits; }

  // The name that a setting gives, with the source that Python has written for it.
  Argument GetCode(const std::string& setting) const;

  // Most kernels have no registers for an activation's operands.
  enum class Operands { kRefused, kTaken };
  Activation GetActivation(const std::string& setting = "activation",
                           Operands operands = Operands::kRefused) const;

  // Fills in the last of three axes from the setting "axes", and returns how many there are.
  int GetAxes(WindowAxis (&axes)[3]) const;

  // Searches once for a compiled call, since that takes longer than some kernels take to run.
  template <typename Search>
  auto Schedule(Search search) {
    if (!lasting_.schedule.has_value()) lasting_.schedule = search();
    return std::any_cast<decltype(search())>(lasting_.schedule);
  }

  double expected_cycles = 0;  // Set by a kernel that has a model of its arithmetic.

 private:
  void* Checked(const std::string& name, DType type, const Shape& shape);

  std::vector<Array> arrays_;
  std::vector<bool> taken_;
  Settings settings_;
  Lasting& lasting_;
  int64_t workspace_bytes_, workspace_taken_ = 0;
  void* workspace_;
};

// (batch, the inputs or outputs along the last `rank` axes, channels)
Shape ImageShape(int64_t batch, const WindowAxis (&axes)[3], int rank, int WindowAxis::* size,
                 int64_t channels);

struct Kernel {
  std::string name;           // That of the custom call.
  std::string configuration;  // Of kernels with the same name, the first is preferred.
  Launches (*declare)(Call&);
};

// Checks a call, and returns its launches. Their kernels do not depend on the arrays' addresses.
Launches Declare(const std::string& name, const std::string& configuration, Call& call);

const std::vector<Kernel>& AllKernels();
std::vector<Kernel> ChannelNormKernels();
std::vector<Kernel> ConcatenatedNormKernels();
std::vector<Kernel> ElementwiseKernels();
std::vector<Kernel> DirectKernels();
std::vector<Kernel> HaloDataKernels();
std::vector<Kernel> HaloFilterKernels();
std::vector<Kernel> MendKernels();
std::vector<Kernel> NormKernels();
std::vector<Kernel> ParameterKernels();
std::vector<Kernel> PoolKernels();
std::vector<Kernel> BoxSumKernels();
std::vector<Kernel> ProductKernels();
std::vector<Kernel> ResampleKernels();
std::vector<Kernel> SlidingKernels();
std::vector<Kernel> StripsKernels();
std::vector<Kernel> TrialKernels();

// Keeps the stream busy for `delay` ns, and then writes the GPU's time in ns.
Launch ReadClock(uint64_t delay, uint64_t* time);

}  // namespace jcc
