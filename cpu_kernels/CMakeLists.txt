cmake_minimum_required(VERSION 3.20)
project(jaxllm_cpu_kernels LANGUAGES CXX)
include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)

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
add_library(jaxllm_kernels MODULE src/ffi.cc src/dispatch.cc src/pack.cc src/placement.cc
            src/self_check.cc src/thread_pool.cc)
target_include_directories(jaxllm_kernels SYSTEM PRIVATE "${XLA_INCLUDE_DIR}")
target_link_libraries(jaxllm_kernels PRIVATE Threads::Threads)
set_target_properties(jaxllm_kernels PROPERTIES PREFIX "lib" SUFFIX ".so")

# Compiles `sources` once more, for an instruction set that is `base` or extends it.
function(add_isa name base sources)
  string(TOUPPER ${name} upper)
  string(TOUPPER ${base} base)
  add_library(${name} OBJECT ${sources})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE JAXLLM_ISA=${name} JAXLLM_${upper} JAXLLM_${base})
  target_compile_definitions(jaxllm_kernels PRIVATE JAXLLM_HAS_${upper})
  target_link_libraries(jaxllm_kernels PRIVATE ${name})
endfunction()

# Adds a build for a dot-product or matrix instruction, if the compiler and its assembler know it.
function(add_dot_product name base source instruction)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" COMPILES_${name})
  if(COMPILES_${name})
    add_isa(${name} ${base} src/${source} ${ARGN})
  endif()
endfunction()

# The compiler is asked, because a Mac may build for another processor than the one CMake runs on.
check_cxx_symbol_exists(__x86_64__ "" FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FOR_AARCH64)

set(all_kernels src/kernels.cc src/quantized.cc src/recurrent.cc)
add_isa(portable portable "${all_kernels}")
if(FOR_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx2 avx2 "${all_kernels}" ${avx2})
  set(avx512 -mavx512f -mavx512bw ${avx2})
  add_isa(avx512 avx512 "${all_kernels}" ${avx512})
  add_dot_product(avx2_vnni avx2 quantized.cc "{vex} vpdpbusd %ymm0, %ymm0, %ymm0"
                  -mavxvnni ${avx2})
  add_dot_product(avx512_vnni avx512 quantized.cc "vpdpbusd %zmm0, %zmm0, %zmm0"
                  -mavx512vnni ${avx512})
  add_dot_product(avx512_bf16 avx512 bfloat16.cc "vdpbf16ps %zmm0, %zmm0, %zmm0"
                  -mavx512bf16 ${avx512})
  add_dot_product(avx512_amx avx512 amx/kernels.cc "tdpbf16ps %tmm0, %tmm1, %tmm2"
                  -mamx-tile -mamx-bf16 -mamx-int8 -mavx512bf16 -mavx512dq -mavx512vnni ${avx512})
  add_isa(amx_twin portable src/amx/kernels.cc)
elseif(FOR_AARCH64)
  add_isa(neon neon "${all_kernels}")
  check_cxx_symbol_exists(__ARM_FEATURE_DOTPROD "" ASSUMES_DOTPROD)  # as on a Mac
  if(NOT ASSUMES_DOTPROD)
    set(dotprod -march=armv8.2-a+dotprod)
  endif()
  add_dot_product(neon_dotprod neon quantized.cc "sdot v0.4s, v0.16b, v0.16b" ${dotprod})
  add_dot_product(neon_mmla neon mmla/kernels.cc "smmla v0.4s, v0.16b, v0.16b"
                  -march=armv8.2-a+dotprod+i8mm+bf16)
endif()

install(TARGETS jaxllm_kernels LIBRARY DESTINATION jaxllm/cpu_kernels)
