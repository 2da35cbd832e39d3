file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cc)
add_library(weightpulse_support STATIC support/model.cc fuzz/targets.cc fuzz/seeds.cc)
add_executable(weightpulse_tests ${sources})
target_include_directories(weightpulse_support PUBLIC .)
# The time goes to the library, and GoogleTest's macros are slow to optimise.
target_compile_options(weightpulse_support PUBLIC -Og)
target_link_libraries(weightpulse_support PUBLIC weightpulse_layers GTest::gmock weightpulse_flags)
target_precompile_headers(weightpulse_support PUBLIC ${WEIGHTPULSE_COMMON_HEADERS} <gmock/gmock.h>)
target_link_libraries(weightpulse_tests PRIVATE weightpulse_support GTest::gmock_main)

add_library(weightpulse_inject MODULE cli/inject.cc)
set_target_properties(weightpulse_inject PROPERTIES CXX_VISIBILITY_PRESET default)
target_link_libraries(weightpulse_inject PRIVATE weightpulse_flags ${CMAKE_DL_LIBS})

# Elsewhere it is only compiled, which keeps it in step and in the linter's sight.
if(WEIGHTPULSE_FUZZERS)
  add_executable(weightpulse_fuzz fuzz/main.cc)
  target_link_options(weightpulse_fuzz PRIVATE -fsanitize=fuzzer)
else()
  add_library(weightpulse_fuzz OBJECT fuzz/main.cc)
endif()
target_link_libraries(weightpulse_fuzz PRIVATE weightpulse_support)
