# The installed package is one shared library, so that its users need none of our dependencies'
# headers or CMake files.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

get_property(objects GLOBAL PROPERTY WEIGHTPULSE_OBJECTS)
add_library(weightpulse_shared SHARED ${objects})
set_target_properties(weightpulse_shared PROPERTIES
  OUTPUT_NAME weightpulse EXPORT_NAME weightpulse LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(weightpulse_shared INTERFACE cxx_std_20)
target_link_libraries(weightpulse_shared PRIVATE weightpulse_layers)
target_link_options(weightpulse_shared PRIVATE
  LINKER:--exclude-libs,ALL LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/weightpulse)
write_basic_package_version_file(weightpulse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS weightpulse_shared EXPORT weightpulse
  LIBRARY COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library PATTERN internal EXCLUDE)
install(EXPORT weightpulse NAMESPACE weightpulse:: FILE weightpulse-config.cmake
  DESTINATION ${package} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/weightpulse-config-version.cmake
  DESTINATION ${package} COMPONENT library)
