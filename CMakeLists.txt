cmake_minimum_required(VERSION 3.26...4.1)
project(jax_cudnn_conv LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(Python_VERSION VERSION_GREATER_EQUAL 3.15)
  message(FATAL_ERROR "The build requirements have no wheels for Python ${Python_VERSION}. Run `make wheel` "
    "with Python 3.12 to 3.14 and install the result from dist/: that abi3 wheel serves every later Python.")
endif()

# The compiler and the headers are build requirements from PyPI, so no CUDA toolkit is needed.
function(wheel_path out distribution path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(m.distribution('${distribution}').locate_file('${path}'))"
    OUTPUT_VARIABLE result OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${out} "${result}" PARENT_SCOPE)
endfunction()

wheel_path(nanobind_DIR nanobind nanobind/cmake)
wheel_path(CUDNN_INCLUDE nvidia-cudnn-cu13 nvidia/cudnn/include)
wheel_path(FRONTEND_INCLUDE nvidia-cudnn-frontend include)
wheel_path(XLA_INCLUDE jaxlib jaxlib/include)
find_package(nanobind CONFIG REQUIRED)

# PyPI has no nvcc for CUDA 12, so that one must be named.
wheel_path(CUDA_ROOT nvidia-cuda-nvcc nvidia/cu13)
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDA_ROOT}/bin/nvcc")
endif()
if(CMAKE_CUDA_COMPILER STREQUAL "${CUDA_ROOT}/bin/nvcc")
  # The wheel's nvcc searches lib64/, but the wheel ships lib/.
  string(APPEND CMAKE_CUDA_FLAGS " \"-L${CUDA_ROOT}/lib\"")
  link_directories("${CUDA_ROOT}/lib") # CMake would cut the flag's path at a space.
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # 100 also carries PTX, which the driver compiles for any later architecture.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100 120-real)
endif()
# In the flags, because CMake's own trial of the compiler needs it too.
string(APPEND CMAKE_CUDA_FLAGS " \"-I${PROJECT_SOURCE_DIR}/cpp/glibc\"")
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is nvcc ${CMAKE_CUDA_COMPILER_VERSION}, and 12.8 is the oldest that works.")
endif()

function(kernel_library name)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${name} PUBLIC cpp)
  target_compile_options(${name} PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endfunction()

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS cpp/kernels/*/*.cu)
file(GLOB HOPPER_SOURCES CONFIGURE_DEPENDS cpp/kernels/hopper/*.cu cpp/kernels/halo/*.cu)
list(REMOVE_ITEM KERNEL_SOURCES ${HOPPER_SOURCES})
kernel_library(kernels ${KERNEL_SOURCES})
# Their instructions exist on this one architecture, so the chosen ones do not apply.
kernel_library(hopper_kernels ${HOPPER_SOURCES})
set_target_properties(hopper_kernels PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(kernels PUBLIC hopper_kernels)

set(KERNEL_SWEEP "" CACHE PATH "If set, the folder in which to build the program for compute-sanitizer")
if(KERNEL_SWEEP)
  add_executable(kernel_sweep tests/kernel_sweep.cu)
  set_target_properties(kernel_sweep PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
    RUNTIME_OUTPUT_DIRECTORY "${KERNEL_SWEEP}")
  target_link_libraries(kernel_sweep PRIVATE kernels)
endif()

file(GLOB HOST_SOURCES CONFIGURE_DEPENDS cpp/cudnn/*.cc cpp/handlers/*.cc)
nanobind_add_module(_ext STABLE_ABI NOMINSIZE ${HOST_SOURCES} cpp/bindings.cc)
set_target_properties(_ext PROPERTIES CXX_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
target_include_directories(_ext SYSTEM PRIVATE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} "${CUDNN_INCLUDE}" "${FRONTEND_INCLUDE}" "${XLA_INCLUDE}")
# No cuDNN is linked: the extension adopts the one that JAX loads.
target_compile_definitions(_ext PRIVATE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
# Building graphs is not hot, and the frontend compiles much faster at -O1.
set_source_files_properties(cpp/cudnn/graph.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
target_link_libraries(_ext PRIVATE kernels ${CMAKE_DL_LIBS})
install(TARGETS _ext LIBRARY DESTINATION jax_cudnn_conv)
