# Each folder is a library that sees only the headers of the folders it links, which keeps
# dependencies running one way.
function(weightpulse_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;LINKS")
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  add_library(weightpulse_${name} STATIC ${sources})
  set(visible ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${visible})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${name} ${visible}/${name} SYMBOLIC)
  list(TRANSFORM layer_USES PREPEND weightpulse_)
  target_include_directories(weightpulse_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${visible})
  target_link_libraries(weightpulse_${name}
    PUBLIC ${layer_USES} PRIVATE ${layer_LINKS} weightpulse_flags)
  set_property(GLOBAL APPEND PROPERTY WEIGHTPULSE_OBJECTS $<TARGET_OBJECTS:weightpulse_${name}>)
endfunction()

weightpulse_layer(base LINKS OpenSSL::Crypto ${WEIGHTPULSE_ZSTD} Threads::Threads)
weightpulse_layer(kernels USES base LINKS hwy::hwy)
weightpulse_layer(tensor USES kernels)
weightpulse_layer(patch USES tensor)
weightpulse_layer(checkpoint USES patch LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(profile USES checkpoint LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(store USES base LINKS CURL::libcurl pugixml::pugixml nlohmann_json::nlohmann_json)
weightpulse_layer(stream USES profile store LINKS OpenSSL::Crypto nlohmann_json::nlohmann_json)
weightpulse_layer(serve USES stream LINKS civetweb-c-library)

# What programs link. It shows them the public headers alone.
add_library(weightpulse INTERFACE)
add_library(weightpulse::weightpulse ALIAS weightpulse)
target_include_directories(weightpulse INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(weightpulse INTERFACE cxx_std_20)
target_link_libraries(weightpulse INTERFACE $<LINK_ONLY:weightpulse_serve>)

set_source_files_properties(base/version.cc PROPERTIES
  COMPILE_DEFINITIONS WEIGHTPULSE_VERSION="${PROJECT_VERSION}")
