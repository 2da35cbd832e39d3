# The plug-in. It links CUDA's runtime statically, so at run time it needs only the driver.
add_library(weightpulse_cuda MODULE backend.cc nvidia/runtime.cu)
set_source_files_properties(backend.cc PROPERTIES LANGUAGE CUDA)
set_target_properties(weightpulse_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(weightpulse_cuda PRIVATE nvidia .. ${PROJECT_SOURCE_DIR}/include)
target_compile_options(weightpulse_cuda PRIVATE --expt-relaxed-constexpr
  $<$<BOOL:${WEIGHTPULSE_WERROR}>:--Werror=all-warnings>)
target_link_libraries(weightpulse_cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(weightpulse_cuda PRIVATE LINKER:--exclude-libs,ALL)
if(SKBUILD)
  install(TARGETS weightpulse_cuda LIBRARY DESTINATION weightpulse COMPONENT python)
else()
  install(TARGETS weightpulse_cuda LIBRARY COMPONENT library)
endif()
