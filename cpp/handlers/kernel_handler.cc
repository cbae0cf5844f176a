// The one handler of all our kernels. A call's attributes name its kernel and its arrays.
#include <sstream>

#include "cudnn/device.h"
#include "handlers/call.h"
#include "handlers/handlers.h"
#include "handlers/xla.h"

namespace jcc {
namespace {

const std::map<ffi::DataType, DType> kTypes = {
    {ffi::F16, DType::kF16},   {ffi::BF16, DType::kBF16}, {ffi::F32, DType::kF32}, {ffi::F64, DType::kF64},
    {ffi::PRED, DType::kBool}, {ffi::U8, DType::kU8},     {ffi::U32, DType::kU32}};

template <typename T>
T Attribute(const ffi::Dictionary& attributes, const std::string& name) {
  auto value = attributes.get<T>(name);
  if (value.has_error()) throw std::runtime_error("the call lacks its attribute " + name);
  return *value;
}

ffi::Error Execute(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    auto text = [&](const std::string& name) {
      return std::string(Attribute<std::string_view>(attributes, name));
    };
    auto settings = [&](const std::string& name) {
      const auto numbers = Attribute<ffi::Span<const double>>(attributes, name);
      return std::vector<double>(numbers.begin(), numbers.end());
    };
    const Buffers buffers(operands, results);
    std::istringstream names(text("arrays"));
    std::vector<Array> arrays;
    for (const ffi::AnyBuffer& buffer : buffers.arrays) {
      const auto shape = buffer.dimensions();
      arrays.push_back(
          {"", kTypes.at(buffer.element_type()), {shape.begin(), shape.end()}, buffer.untyped_data()});
      names >> arrays.back().name;
    }
    Call call(std::move(arrays), settings, buffers.workspace_bytes, buffers.workspace);
    Check(Prepare(text("kernel"), text("configuration"), call)(stream), "launch a kernel");
  });
}

XLA_FFI_DEFINE_HANDLER(
    kExecute, Execute,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers KernelHandlers() {
  Handlers handlers;
  // The names differ only so that programs and profiles can be read.
  for (const Kernel& kernel : AllKernels()) handlers["jcc_" + kernel.name] = {{"execute", kExecute}};
  return handlers;
}

}  // namespace jcc
