cmake_minimum_required(VERSION 3.25)
project(weightpulse VERSION 0.1.0 LANGUAGES CXX)

option(WEIGHTPULSE_TESTS "Build the C++ tests" OFF)
option(WEIGHTPULSE_FUZZERS "Build the libFuzzer program too, which takes Clang" OFF)
option(WEIGHTPULSE_CUDA "Build the CUDA plug-in, if there is a compiler for it" ON)
option(WEIGHTPULSE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The public headers make their own declarations visible.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)

# The plug-in is built wherever there is an nvcc that works and knows C++20.
if(WEIGHTPULSE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(WEIGHTPULSE_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Machine code for Hopper. For any other GPU from Ampere on, the driver compiles at first use.
    set(CMAKE_CUDA_ARCHITECTURES 80-virtual 90-real)
  endif()
  enable_language(CUDA)
endif()
# The library finds it beside itself, and a Python installation's program finds it in the package.
set(CMAKE_INSTALL_RPATH $ORIGIN)

# Most of the time of the compiler and the linter goes to headers, so they take several files at once.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

add_library(weightpulse_flags INTERFACE)
# GCC 12 wrongly reports -Wrestrict inside std::string.
target_compile_options(weightpulse_flags INTERFACE
  -fno-semantic-interposition -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
  $<$<BOOL:${WEIGHTPULSE_WERROR}>:-Werror>)

set(WEIGHTPULSE_COMMON_HEADERS <algorithm> <atomic> <chrono> <condition_variable> <filesystem>
  <functional> <map> <memory> <mutex> <optional> <set> <span> <sstream> <string> <thread> <vector>)

add_subdirectory(src)
add_subdirectory(cli)
if(SKBUILD)
  add_subdirectory(python/bindings)
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
if(WEIGHTPULSE_TESTS)
  add_subdirectory(tests)
endif()
