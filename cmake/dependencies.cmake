# Each dependency comes from the system if it is there. Failing that, the small ones are downloaded
# at a pinned release, for users without root. Otherwise the build stops with the install command.
option(WEIGHTPULSE_DOWNLOAD "Download dependencies that are not installed" ON)

function(weightpulse_missing name package)
  message(FATAL_ERROR "${name} is missing. On Debian or Ubuntu run: sudo apt-get install ${package}")
endfunction()

# Downloads `repository` at `tag` and adds `subdir` of it to the build.
macro(weightpulse_download name package repository tag subdir)
  set(source "${CMAKE_BINARY_DIR}/_deps/${name}-${tag}")
  if(WEIGHTPULSE_DOWNLOAD AND NOT EXISTS "${source}")
    execute_process(ERROR_QUIET COMMAND
      git clone --quiet --depth 1 --branch ${tag} https://github.com/${repository} "${source}")
  endif()
  if(NOT EXISTS "${source}/${subdir}/CMakeLists.txt")
    weightpulse_missing(${name} ${package})
  endif()
  add_subdirectory("${source}/${subdir}" "${source}-build" EXCLUDE_FROM_ALL SYSTEM)
endmacro()

find_package(Threads REQUIRED)

find_package(OpenSSL 3 QUIET COMPONENTS Crypto)
if(NOT OpenSSL_FOUND)
  weightpulse_missing("OpenSSL 3" libssl-dev)
endif()

find_package(CURL 7.85 QUIET)
if(NOT CURL_FOUND)
  weightpulse_missing("libcurl 7.85 or newer" libcurl4-openssl-dev)
endif()

find_library(WEIGHTPULSE_MICROHTTPD microhttpd)
find_path(WEIGHTPULSE_MICROHTTPD_HEADER microhttpd.h)
if(NOT WEIGHTPULSE_MICROHTTPD OR NOT WEIGHTPULSE_MICROHTTPD_HEADER)
  weightpulse_missing(libmicrohttpd libmicrohttpd-dev)
endif()
add_library(microhttpd UNKNOWN IMPORTED)
set_target_properties(microhttpd PROPERTIES IMPORTED_LOCATION ${WEIGHTPULSE_MICROHTTPD}
  INTERFACE_INCLUDE_DIRECTORIES ${WEIGHTPULSE_MICROHTTPD_HEADER})

find_package(pugixml 1.12 QUIET)
if(NOT pugixml_FOUND)
  weightpulse_download(pugixml libpugixml-dev zeux/pugixml v1.14 .)
endif()

find_package(hwy 1.0 QUIET)
if(NOT hwy_FOUND)
  foreach(part TESTS EXAMPLES CONTRIB INSTALL)
    set(HWY_ENABLE_${part} OFF CACHE BOOL "")
  endforeach()
  weightpulse_download(Highway libhwy-dev google/highway 1.2.0 .)
  add_library(hwy::hwy ALIAS hwy)
endif()

find_package(zstd 1.5.1 QUIET)
if(TARGET zstd::libzstd_shared)
  set(WEIGHTPULSE_ZSTD zstd::libzstd_shared)
else()
  foreach(part PROGRAMS SHARED TESTS)
    set(ZSTD_BUILD_${part} OFF CACHE BOOL "")
  endforeach()
  weightpulse_download(zstd libzstd-dev facebook/zstd v1.5.7 build/cmake)
  set(WEIGHTPULSE_ZSTD libzstd_static)
endif()

find_package(nlohmann_json 3.11 QUIET)
if(NOT nlohmann_json_FOUND)
  weightpulse_download(nlohmann-json nlohmann-json3-dev nlohmann/json v3.11.3 .)
endif()

find_package(CLI11 2.1 QUIET)
if(NOT CLI11_FOUND)
  weightpulse_download(CLI11 libcli11-dev CLIUtils/CLI11 v2.4.2 .)
endif()

if(WEIGHTPULSE_TESTS)
  find_package(GTest QUIET CONFIG)
  if(NOT TARGET GTest::gmock_main)
    weightpulse_download(GoogleTest libgmock-dev google/googletest v1.15.2 .)
  endif()
endif()
