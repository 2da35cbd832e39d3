file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(weightpulse_tests ${sources})
target_include_directories(weightpulse_tests PRIVATE .)
# The time goes to the library, and GoogleTest's macros are slow to optimise.
target_compile_options(weightpulse_tests PRIVATE -Og)
target_link_libraries(weightpulse_tests PRIVATE weightpulse_stream GTest::gmock_main weightpulse_warnings)
