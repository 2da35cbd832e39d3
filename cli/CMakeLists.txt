file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(weightpulse_cli ${sources})
set_target_properties(weightpulse_cli PROPERTIES OUTPUT_NAME weightpulse)
# Nothing here is hot, and the two header libraries are slow to optimise.
target_compile_options(weightpulse_cli PRIVATE -O1)
target_precompile_headers(weightpulse_cli PRIVATE ${WEIGHTPULSE_COMMON_HEADERS} <nlohmann/json.hpp>)
target_link_libraries(weightpulse_cli PRIVATE
  weightpulse CLI11::CLI11 nlohmann_json::nlohmann_json weightpulse_flags)
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(lib $ORIGIN/../lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  set_target_properties(weightpulse_cli PROPERTIES INSTALL_RPATH
    "$ORIGIN/../weightpulse;${lib}/site-packages/weightpulse;${lib}/dist-packages/weightpulse")
  install(TARGETS weightpulse_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  include(GNUInstallDirs)
  set_target_properties(weightpulse_cli PROPERTIES INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
  install(TARGETS weightpulse_cli)
endif()
