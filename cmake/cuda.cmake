# The CUDA back end: a module that libpropfan.so loads at run time. It opens NVIDIA's libraries itself, so building it
# takes only their headers.

set(hints ${PROPFAN_CUDA_ROOT} ENV CUDA_HOME ENV CUDA_PATH)
set(suffixes include targets/x86_64-linux/include)
find_path(CUDA_INCLUDE_DIR nvrtc.h HINTS ${hints} /usr/local/cuda PATH_SUFFIXES ${suffixes})
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${hints} /usr/local/cuda /usr/include/x86_64-linux-gnu
          PATH_SUFFIXES ${suffixes})
if(NOT CUDA_INCLUDE_DIR OR NOT CUDNN_INCLUDE_DIR)
  message(STATUS "Building no CUDA back end: the headers of CUDA 13 and cuDNN 9 were not found")
  return()
endif()

file(GLOB device_sources CONFIGURE_DEPENDS backends/cuda/kernels/*.cuh ir/scalar_math.h)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${device_sources}" -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${device_sources} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake ${CMAKE_CURRENT_LIST_DIR}/embedded.cpp.in
  COMMENT "Embedding the kernel sources"
  VERBATIM)

propfan_glob(sources backends/cuda)
add_library(propfan_cuda MODULE ${sources} ${embedded})
propfan_optimize(propfan_cuda 1)
target_include_directories(propfan_cuda SYSTEM PRIVATE ${CUDA_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
target_link_libraries(propfan_cuda PRIVATE propfan propfan_internal nlohmann_json::nlohmann_json)
target_link_options(propfan_cuda PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/cuda_exports.map)
add_dependencies(product propfan_cuda)
