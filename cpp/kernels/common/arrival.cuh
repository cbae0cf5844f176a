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

  __device__ void Arrive() {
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

// Where a warp's first lane arrives for all of it, racecheck takes only that lane's reads to be over.
template <typename T>
__device__ __forceinline__ T ReadByFirstLane(const T& shared) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  union {
    T value;
    uint32_t words[sizeof(T) / sizeof(uint32_t)];
  } copy{};
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint32_t); ++i) {
    const uint32_t word = threadIdx.x % 32 ? 0 : reinterpret_cast<const uint32_t*>(&shared)[i];
    copy.words[i] = __shfl_sync(~0u, word, 0);
  }
  return copy.value;
}

}  // namespace jcc
