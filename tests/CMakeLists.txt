file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cc)
add_library(weightpulse_support STATIC support/model.cc fuzz/targets.cc fuzz/seeds.cc)
add_executable(weightpulse_tests ${sources})
target_include_directories(weightpulse_support PUBLIC .)
# The time goes to the library, and GoogleTest's macros are slow to optimise.
target_compile_options(weightpulse_support PUBLIC -Og)
target_link_libraries(weightpulse_support PUBLIC weightpulse_layers GTest::gmock weightpulse_flags)
target_precompile_headers(weightpulse_support PUBLIC ${WEIGHTPULSE_COMMON_HEADERS} <gmock/gmock.h>)
target_link_libraries(weightpulse_tests PRIVATE weightpulse_support GTest::gmock_main)

# The CUDA backend's own source, on a strict stand-in for CUDA's runtime and its blocks of threads.
add_library(weightpulse_stand_in SHARED ${PROJECT_SOURCE_DIR}/src/cuda/backend.cc gpu/stand_in/runtime.cc)
set_target_properties(weightpulse_stand_in PROPERTIES UNITY_BUILD OFF)
target_include_directories(weightpulse_stand_in PRIVATE
  gpu/stand_in ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(weightpulse_stand_in PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O2>)
target_link_libraries(weightpulse_stand_in PRIVATE weightpulse_flags)
target_link_libraries(weightpulse_tests PRIVATE weightpulse_stand_in)
target_compile_definitions(weightpulse_support PUBLIC
  WEIGHTPULSE_GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/golden/format1")

# The C++ program of the last release's manual.
add_executable(weightpulse_released_follow compatibility/released/follow.cc)
target_link_libraries(weightpulse_released_follow PRIVATE weightpulse weightpulse_flags)

foreach(source cli/inject.cc stores/bucket_mount.cc)
  cmake_path(GET source STEM name)
  add_library(weightpulse_${name} MODULE ${source})
  set_target_properties(weightpulse_${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(weightpulse_${name} PRIVATE -U_FORTIFY_SOURCE)
  target_link_libraries(weightpulse_${name} PRIVATE weightpulse_flags ${CMAKE_DL_LIBS})
endforeach()

# Elsewhere it is only compiled, which keeps it in step and in the linter's sight.
if(WEIGHTPULSE_FUZZERS)
  add_executable(weightpulse_fuzz fuzz/main.cc)
  target_link_options(weightpulse_fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(weightpulse_fuzz OBJECT fuzz/main.cc)
endif()
target_link_libraries(weightpulse_fuzz PRIVATE weightpulse_support)
