// Barriers in shared memory, at which some warps wait for others or for copies. They need sm80.
#pragma once

#include "kernels/common/tiles.cuh"

namespace jcc {

// Tells when a buffer is ready: once so many have arrived, and with them the copies that they have announced.
class Arrival {
 public:
  __device__ void Initialise(int arrivals = 1) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(Address()), "r"(arrivals));
  }

  // The whole warp must call it, and counts once.
  __device__ void Arrive() {
    __syncwarp();
    if (threadIdx.x % 32) return;
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(Address()) : "memory");
  }

  // `use` counts how often the buffer was ready before. With -1 it returns at once.
  __device__ void Wait(int use) {
#if __CUDA_ARCH__ >= 900
#define JCC_WAIT "try_wait"
#else
#define JCC_WAIT "test_wait"
#endif
    asm volatile("{ .reg .pred done; AGAIN: mbarrier." JCC_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(Address()),
                 "r"(use & 1)
                 : "memory");
  }

  __device__ uint32_t Address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

}  // namespace jcc
