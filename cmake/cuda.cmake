# The CUDA back end: a module that libpropfan.so loads at run time. It opens NVIDIA's libraries itself, so building it
# takes only their headers.

# Sets `variable` to the first folder whose `header` has a line that matches `version`.
function(propfan_find_cuda_headers variable header version)
  foreach(root IN ITEMS $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /usr ${PROPFAN_CUDA_ROOT})
    foreach(folder IN ITEMS include include/x86_64-linux-gnu targets/x86_64-linux/include)
      if(EXISTS ${root}/${folder}/${header})
        file(STRINGS ${root}/${folder}/${header} lines REGEX ${version})
        if(lines)
          set(${variable} ${root}/${folder} PARENT_SCOPE)
          return()
        endif()
      endif()
    endforeach()
  endforeach()
endfunction()

propfan_find_cuda_headers(cuda_headers cuda.h "define CUDA_VERSION 13")
propfan_find_cuda_headers(cudnn_headers cudnn_version.h "define CUDNN_MAJOR 9")
if(NOT cuda_headers OR NOT cudnn_headers OR NOT EXISTS ${cuda_headers}/nvrtc.h OR NOT EXISTS ${cuda_headers}/cublasLt.h)
  message(STATUS "Building no CUDA back end: the headers of CUDA 13 and cuDNN 9 were not found")
  return()
endif()
set(PROPFAN_CUDA_FOUND ON CACHE INTERNAL "Whether the CUDA back end is built")

file(GLOB device_sources CONFIGURE_DEPENDS backends/cuda/kernels/*.cuh backends/cuda/kernels/*/*.cuh
     core/narrow_floats.h ir/scalar_math.h)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${device_sources}" -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${device_sources} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake ${CMAKE_CURRENT_LIST_DIR}/embedded.cpp.in
  COMMENT "Embedding the kernel sources"
  VERBATIM)

propfan_glob(sources backends/cuda)
add_library(propfan_cuda_objects OBJECT ${sources} ${embedded})
propfan_optimize_with_precompiled(propfan_cuda_objects 1)
# Searched last, because a folder under /usr also holds the system's C library, which is not the compiler's.
target_compile_options(propfan_cuda_objects PUBLIC -idirafter${cuda_headers} -idirafter${cudnn_headers})
target_link_libraries(propfan_cuda_objects PUBLIC propfan propfan_internal)

add_library(propfan_cuda MODULE)
target_link_libraries(propfan_cuda PRIVATE propfan_cuda_objects)
target_link_options(propfan_cuda PRIVATE LINKER:--no-undefined
                    LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/cuda_exports.map)
list(TRANSFORM PROPFAN_CUDA_ROOT APPEND /lib OUTPUT_VARIABLE cuda_libraries)
propfan_bundle(propfan_cuda . ${cuda_libraries})
add_dependencies(product propfan_cuda)

# It lies beside the library, which runs it to list the GPUs.
add_executable(propfan_list_gpus list_gpus/main.cpp)
set_target_properties(propfan_list_gpus PROPERTIES OUTPUT_NAME propfan-list-gpus
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
target_link_libraries(propfan_list_gpus PRIVATE propfan propfan_internal)
propfan_bundle(propfan_list_gpus .)
add_dependencies(product propfan_list_gpus)
