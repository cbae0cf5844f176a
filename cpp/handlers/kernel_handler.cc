// The one handler of all our kernels. A call's attributes name its kernel and its arrays, and are all that is
// needed to compile it.
#include <sstream>

#include "calls/call.h"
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

Launches LaunchesOf(const Buffers& buffers, const ffi::Dictionary& attributes, Lasting& lasting) {
  auto text = [&](const std::string& name) {
    return std::string(Attribute<std::string_view>(attributes, name));
  };
  auto numbers = [&](const std::string& name) {
    const auto span = Attribute<ffi::Span<const double>>(attributes, name);
    return std::vector<double>(span.begin(), span.end());
  };
  std::istringstream names(text("arrays"));
  std::vector<Array> arrays;
  for (const ffi::AnyBuffer& buffer : buffers.arrays) {
    const auto shape = buffer.dimensions();
    arrays.push_back(
        {"", kTypes.at(buffer.element_type()), {shape.begin(), shape.end()}, buffer.untyped_data()});
    names >> arrays.back().name;
  }
  Call call(std::move(arrays), {numbers, text}, lasting, buffers.workspace_bytes, buffers.workspace);
  try {
    return Declare(text("kernel"), text("configuration"), call);
  } catch (const Unsupported& limit) {
    throw std::runtime_error(
        "this program was planned for another GPU than this sm" +
        std::to_string(lasting.limits.architecture) + " (" + limit.what() +
        "). Compile or export it again here, or under jcc.options(gpu=...) with this GPU's name");
  }
}

// Those that the call was planned for, as far as the device allows, since its workspace depends on them.
Limits LimitsFor(int device, const ffi::Dictionary& attributes) {
  auto number = [&](const char* name) {
    return static_cast<int>(Attribute<ffi::Span<const double>>(attributes, name)[0]);
  };
  const Limits own = LimitsOf(device), planned{number("architecture"), number("shared_memory")};
  const bool runs_as_planned = planned.architecture <= own.architecture && !planned.IsHopper();
  return {runs_as_planned ? planned.architecture : own.architecture,
          std::min(planned.shared_memory, own.shared_memory)};
}

struct Loaded {
  Lasting lasting;
  std::vector<CUfunction> functions;  // One for each launch.
};

Loaded& LoadedFor(Held& held, int device, const ffi::RemainingArgs& operands,
                  const ffi::RemainingRets& results, const ffi::Dictionary& attributes) {
  return held.For<Loaded>(device, [&] {
    auto loaded = std::make_shared<Loaded>(Loaded{{LimitsFor(device, attributes)}});
    for (const Launch& launch : LaunchesOf(Buffers(operands, results), attributes, loaded->lasting)) {
      loaded->functions.push_back(Load(device, launch.source));
    }
    return loaded;
  });
}

// Runs on every device before the program's first step. Loading a kernel later could wait for ever on a
// collective that has started.
ffi::Error Initialize(Held* held, int32_t device, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
  return Guarded([&] { LoadedFor(*held, device, operands, results, attributes); });
}

ffi::Error Execute(CUstream stream, Held* held, int32_t device, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary attributes) {
  return Guarded([&] {
    Loaded& loaded = LoadedFor(*held, device, operands, results, attributes);
    Launches launches = LaunchesOf(Buffers(operands, results), attributes, loaded.lasting);
    for (size_t i = 0; i < launches.size(); ++i)
      Start(loaded.functions.at(i), std::move(launches[i]), stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize, WithHeld(ffi::Ffi::BindInitialize()).Attrs());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       WithHeld(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>()).Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handlers KernelHandlers() {
  Handlers handlers;
  // The names differ only so that programs and profiles can be read.
  for (const Kernel& kernel : AllKernels()) {
    handlers["jcc_" + kernel.name] = {
        {"instantiate", kInstantiate}, {"initialize", kInitialize}, {"execute", kExecute}};
  }
  return handlers;
}

XLA_FFI_TypeId* HeldId() { return &Held::id; }

const XLA_FFI_TypeInfo* HeldInfo() {
  static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<Held>();
  return &kInfo;
}

}  // namespace jcc
