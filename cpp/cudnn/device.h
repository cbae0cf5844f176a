// CUDA devices, as the plans need them. Failures are thrown as std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace jcc {

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch on this thread would report it again.
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

class ScopedDevice {
 public:
  explicit ScopedDevice(int device) : device_(device) {
    Check(cudaGetDevice(&previous_), "find the current device");
    Check(cudaSetDevice(device), "select a device");
  }
  ScopedDevice(const ScopedDevice&) = delete;
  ~ScopedDevice() {
    // A fresh thread reports device 0, and selecting that would create a context on it.
    if (previous_ != device_ && previous_ != 0) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace jcc
