cmake_minimum_required(VERSION 3.20)
project(jaxllm_cpu_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The source spells out every fused multiply-add, so that all tile shapes round alike.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(NOT XLA_INCLUDE_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(XLA_INCLUDE_DIR "${jaxlib}/include")
endif()

find_package(Threads REQUIRED)
add_library(jaxllm_kernels MODULE src/ffi.cc src/dispatch.cc src/thread_pool.cc)
target_include_directories(jaxllm_kernels SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(jaxllm_kernels PRIVATE Threads::Threads)
set_target_properties(jaxllm_kernels PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles kernels.cc once more, for one instruction set.
function(add_isa name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT src/kernels.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE JAXLLM_ISA=${name} JAXLLM_${upper})
  target_compile_definitions(jaxllm_kernels PRIVATE JAXLLM_HAS_${upper})
  target_link_libraries(jaxllm_kernels PRIVATE ${name})
endfunction()

# The compiler is asked, because a Mac may build for another processor than the one CMake runs on.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FOR_AARCH64)

add_isa(portable)
if(FOR_X86_64)
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512 -mavx512f -mavx2 -mfma -mf16c)
elseif(FOR_AARCH64)
  add_isa(neon)
endif()

install(TARGETS jaxllm_kernels LIBRARY DESTINATION jaxllm/cpu_kernels)
