#pragma once

#include <xla/ffi/api/ffi.h>

#include <stdexcept>
#include <vector>

namespace jcc {

namespace ffi = xla::ffi;

// A call's operands and then its results, in order.
class Buffers {
 public:
  Buffers(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results) {
    for (size_t i = 0; i < operands.size(); ++i) Add(operands.get<ffi::AnyBuffer>(i).value());
    for (size_t i = 0; i < results.size(); ++i) Add(*results.get<ffi::AnyBuffer>(i).value());
  }

  const std::vector<ffi::AnyBuffer>& All() const { return all_; }
  const ffi::AnyBuffer& Next() { return all_.at(next_++); }

  // The next buffer's memory, or null for one that the call leaves out.
  template <typename T = void>
  T* Take(bool present = true) {
    return present ? static_cast<T*>(Next().untyped_data()) : nullptr;
  }

  std::vector<void*> TakeAllButLast() {
    std::vector<void*> taken;
    while (next_ + 1 < all_.size()) taken.push_back(Take());
    return taken;
  }

 private:
  void Add(const ffi::AnyBuffer& buffer) {
    // XLA's own kernels assume as much, and cuDNN's plans are built for it.
    constexpr uintptr_t kAlignment = 16;
    if (buffer.size_bytes() && reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kAlignment) {
      throw std::runtime_error("an array is not aligned to 16 bytes; copy it with jnp.array");
    }
    all_.push_back(buffer);
  }

  std::vector<ffi::AnyBuffer> all_;
  size_t next_ = 0;
};

// No exception may cross into XLA.
template <typename Body>
ffi::Error Guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_cudnn_conv: ") + error.what());
  }
}

}  // namespace jcc
