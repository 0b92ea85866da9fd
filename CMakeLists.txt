cmake_minimum_required(VERSION 3.18...4.0)
project(tensoryard LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(JPEG)
if(NOT JPEG_FOUND)
  message(FATAL_ERROR "tensoryard needs libjpeg-turbo's headers. On Debian or Ubuntu: apt-get install libjpeg-dev")
endif()

find_package(PNG)
find_path(XXHASH_HEADER xxhash.h)
find_path(DEFLATE_HEADER libdeflate.h)
find_library(DEFLATE_LIBRARY deflate)
if(NOT PNG_FOUND OR NOT XXHASH_HEADER OR NOT DEFLATE_HEADER OR NOT DEFLATE_LIBRARY)
  message(FATAL_ERROR "tensoryard needs libpng's, libdeflate's and xxHash's headers. On Debian or Ubuntu: apt-get install libpng-dev libdeflate-dev libxxhash-dev")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
# The instruction sets of an architecture are in native/kernels/ARCHITECTURE.
list(FILTER sources EXCLUDE REGEX "native/kernels/[^/]+/")
string(REGEX REPLACE "^(AMD64|amd64)$" x86_64 architecture "${CMAKE_SYSTEM_PROCESSOR}")
if(NOT architecture)
  message(FATAL_ERROR "the toolchain file must set CMAKE_SYSTEM_PROCESSOR, which chooses the kernels")
endif()
file(GLOB_RECURSE sets CONFIGURE_DEPENDS native/kernels/${architecture}/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources} ${sets})
target_include_directories(_native PRIVATE native ${XXHASH_HEADER})
# Fused multiply-adds would move colour edits by a level on Arm.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off)
# Without this GCC keeps loops with floor() or a comparison scalar. No value changes.
set_source_files_properties(native/image/filter.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
target_link_libraries(_native PRIVATE JPEG::JPEG PNG::PNG ${DEFLATE_LIBRARY} Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION tensoryard)
