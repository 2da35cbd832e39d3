# Each folder is a library that sees only the headers of the folders it links, which keeps
# dependencies running one way. Layers share precompiled standard headers: those of `base` if they
# loop over weights, and otherwise those of `store`, which are optimised less and compile sooner.
function(weightpulse_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "HEADERS_FROM" "USES;LINKS")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  cmake_path(GET folder FILENAME name)
  cmake_path(GET folder PARENT_PATH parent)
  add_library(weightpulse_${name} STATIC ${sources})
  set(visible ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${visible}/${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${folder} ${visible}/${folder} SYMBOLIC)
  list(TRANSFORM layer_USES PREPEND weightpulse_)
  target_include_directories(weightpulse_${name} PUBLIC ${PROJECT_SOURCE_DIR}/include ${visible})
  target_link_libraries(weightpulse_${name}
    PUBLIC ${layer_USES} PRIVATE ${layer_LINKS} weightpulse_flags)
  if(layer_HEADERS_FROM STREQUAL name)
    target_precompile_headers(weightpulse_${name} PRIVATE ${WEIGHTPULSE_COMMON_HEADERS})
  elseif(layer_HEADERS_FROM)
    target_precompile_headers(weightpulse_${name} REUSE_FROM weightpulse_${layer_HEADERS_FROM})
  endif()
  if(layer_HEADERS_FROM STREQUAL store)
    target_compile_options(weightpulse_${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
  set_property(GLOBAL APPEND PROPERTY WEIGHTPULSE_OBJECTS $<TARGET_OBJECTS:weightpulse_${name}>)
endfunction()

weightpulse_layer(base HEADERS_FROM base LINKS OpenSSL::Crypto ${WEIGHTPULSE_ZSTD} Threads::Threads)
weightpulse_layer(kernels USES base LINKS hwy::hwy)
# Highway includes a file again for each instruction set.
set_target_properties(weightpulse_kernels PROPERTIES UNITY_BUILD OFF)
weightpulse_layer(gpu HEADERS_FROM base USES kernels LINKS ${CMAKE_DL_LIBS})
weightpulse_layer(tensor HEADERS_FROM base USES gpu)
weightpulse_layer(codec HEADERS_FROM base USES tensor)
weightpulse_layer(patch HEADERS_FROM base USES codec)
weightpulse_layer(checkpoint HEADERS_FROM base USES patch LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(group HEADERS_FROM store USES patch)
weightpulse_layer(recipe HEADERS_FROM store USES checkpoint LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(quantize HEADERS_FROM base USES recipe group)
weightpulse_layer(placed HEADERS_FROM base USES checkpoint group)
weightpulse_layer(store HEADERS_FROM store USES base LINKS CURL::libcurl pugixml::pugixml nlohmann_json::nlohmann_json)
weightpulse_layer(stream/format HEADERS_FROM store USES checkpoint store
  LINKS OpenSSL::Crypto nlohmann_json::nlohmann_json)
weightpulse_layer(stream/log HEADERS_FROM store USES format)
weightpulse_layer(stream/fleet HEADERS_FROM store USES log LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(stream/read HEADERS_FROM store USES fleet group)
weightpulse_layer(stream/maintain HEADERS_FROM store USES read)
weightpulse_layer(stream/publish HEADERS_FROM store USES maintain quantize)
weightpulse_layer(stream/subscribe HEADERS_FROM store USES read placed
  LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(control HEADERS_FROM store USES read LINKS nlohmann_json::nlohmann_json)
weightpulse_layer(page HEADERS_FROM store USES base)
weightpulse_layer(serve HEADERS_FROM store USES fleet page LINKS microhttpd nlohmann_json::nlohmann_json)
weightpulse_layer(profile HEADERS_FROM base USES read page quantize LINKS nlohmann_json::nlohmann_json)

add_library(weightpulse_layers INTERFACE)
target_link_libraries(weightpulse_layers INTERFACE
  weightpulse_publish weightpulse_subscribe weightpulse_control weightpulse_serve weightpulse_profile)

# What programs link. It shows them the public headers alone.
add_library(weightpulse INTERFACE)
add_library(weightpulse::weightpulse ALIAS weightpulse)
target_include_directories(weightpulse INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(weightpulse INTERFACE cxx_std_20)
target_link_libraries(weightpulse INTERFACE $<LINK_ONLY:weightpulse_layers>)

set_source_files_properties(base/version.cc PROPERTIES
  COMPILE_DEFINITIONS WEIGHTPULSE_VERSION="${PROJECT_VERSION}")

if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  add_subdirectory(cuda)
endif()
