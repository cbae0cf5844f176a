// A convolution's kernel in global memory.
#pragma once

namespace jcc {

// Beside images of a half type it may be float32, as a model stores it, and is then rounded as it is loaded.
struct Weights {
  const void* data;
  bool is_float32;

  // Calls `use` with a pointer of the right type, for images of type T.
  template <typename T, typename Use>
  constexpr void Visit(Use use) const {
    if constexpr (sizeof(T) < sizeof(float)) {
      if (is_float32) return use(static_cast<const float*>(data));
    }
    use(static_cast<const T*>(data));
  }
};

}  // namespace jcc
