cmake_minimum_required(VERSION 3.18)
project(headrace LANGUAGES CXX)

option(HEADRACE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A wheel must run on other processors, whatever this compiler's default is. Only the kernels below use extensions.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_compile_options(-march=x86-64)
endif()

if(HEADRACE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=address,undefined)
  set(CMAKE_CXX_FLAGS_RELEASE "")
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# With contraction on, a compiler fuses a multiply and an add in one tile shape but not in another, and results differ.
add_library(options INTERFACE)
target_compile_options(options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno)
target_include_directories(options INTERFACE .)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)

add_library(runtime STATIC ${runtime_sources})
target_link_libraries(runtime PUBLIC options Threads::Threads)

# A tile needs every vector register, and each of these passes makes GCC spill some.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set(keep_tiles_in_registers
    -fira-region=one -fno-peel-loops -fno-predictive-commoning -fno-schedule-insns -fno-split-loops -fno-tree-ter)
endif()

# Compiles the kernels for one instruction set: into the namespace `name`, with isa/`header` and any further flags.
function(add_kernels name header)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE HEADRACE_ISA=${name} HEADRACE_ISA_HEADER="kernels/isa/${header}.h")
  target_compile_options(${name} PRIVATE ${ARGN} ${keep_tiles_in_registers})
  target_link_libraries(${name} PRIVATE options)
  target_sources(runtime PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernels(avx2 avx2 -mavx2 -mfma -mf16c)
  set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni -mfma -mf16c)
  add_kernels(avx512 avx512 ${avx512_flags})
  add_kernels(avx512_bf16 avx512_bf16 ${avx512_flags} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon neon)
  add_kernels(neon_dot neon -march=armv8.2-a+dotprod)
endif()

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP ${binding_sources})
target_link_libraries(_native PRIVATE runtime)
install(TARGETS _native LIBRARY DESTINATION headrace)
