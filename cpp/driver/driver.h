// NVIDIA's driver, which is found at run time. Without CUDA's runtime library, one build serves every CUDA.
// Failures are thrown as std::runtime_error.
#pragma once

#include <cuda.h>

namespace jcc {

void* DriverSymbol(const char* name);
void Check(CUresult status, const char* action);

// The driver's function of this name. The header may make the name a macro for that of a later version.
#define JCC_DRIVER(function) JCC_DRIVER_EXPANDED(function)
#define JCC_DRIVER_EXPANDED(function)                                                         \
  [] {                                                                                        \
    static const auto found = reinterpret_cast<decltype(&function)>(DriverSymbol(#function)); \
    return found;                                                                             \
  }()

// What a device allows.
struct Limits {
  int architecture;   // 90 for sm90.
  int shared_memory;  // The most bytes for one block.

  bool IsHopper() const { return architecture == 90; }  // No later GPU has its products.

  // An A100, Hopper and a B200 have stacked memory, with several times the bandwidth for each SM.
  bool HasSlowMemory() const { return architecture != 80 && (architecture < 90 || architecture >= 110); }
};

Limits LimitsOf(int device);

// Makes the context that XLA uses for this device the thread's current one.
class ScopedDevice {
 public:
  explicit ScopedDevice(int device);
  ScopedDevice(const ScopedDevice&) = delete;
  ~ScopedDevice();

 private:
  CUdevice device_;
};

}  // namespace jcc
