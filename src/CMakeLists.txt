# libpropfan.so from one object library for each folder, then the command and the CUDA module on top of it.

add_library(propfan SHARED)
add_library(propfan::propfan ALIAS propfan)
target_include_directories(propfan PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(propfan PRIVATE LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(propfan PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

# What any code that includes the private headers needs.
add_library(propfan_internal INTERFACE)
target_include_directories(propfan_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(propfan_internal INTERFACE fmt::fmt external::xxhash Threads::Threads ${CMAKE_DL_LIBS})

function(propfan_component folder level)
  cmake_path(GET folder FILENAME name)
  propfan_glob(sources ${folder})
  add_library(propfan_${name} OBJECT ${sources})
  propfan_optimize_with_precompiled(propfan_${name} ${level})
  target_link_libraries(propfan_${name} PRIVATE propfan_internal ${ARGN})
  target_link_libraries(propfan PRIVATE propfan_${name})
endfunction()

# ONNX::onnx holds the protobuf messages too; linking ONNX::onnx_proto as well would register them twice and abort.
set(onnx ONNX::onnx protobuf::libprotobuf)

#                 folder             -O  libraries
propfan_component(core               2)
propfan_component(ir                 1)
propfan_component(eval               2   re2::re2)
propfan_component(onnx               1   ${onnx})
propfan_component(passes             1)
propfan_component(runtime            2)
propfan_component(backends/reference 2)
propfan_component(backends/cpu       2   external::dnnl hwy::hwy)
propfan_component(formats            1   ${onnx} nlohmann_json::nlohmann_json external::zip)
propfan_component(compile            1)
propfan_component(engine             1)
propfan_component(api                1)
propfan_component(quantisation       1)

include(${PROJECT_SOURCE_DIR}/cmake/include_order.cmake)

set_source_files_properties(core/version.cpp PROPERTIES COMPILE_DEFINITIONS PROPFAN_VERSION="${PROJECT_VERSION}")
propfan_bundle(propfan .)
add_dependencies(product propfan)

# The page of `propfan profile --html`, with its style and script inside it, as a string.
foreach(part IN ITEMS css js html)
  file(READ cli/page/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cli/page/page.${part})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
configure_file(cli/page/page.cpp.in page.cpp @ONLY)

propfan_glob(sources cli)
add_executable(propfan_cli ${sources} ${CMAKE_CURRENT_BINARY_DIR}/page.cpp)
set_target_properties(propfan_cli PROPERTIES OUTPUT_NAME propfan)
propfan_optimize_with_precompiled(propfan_cli 1)
target_include_directories(propfan_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(propfan_cli PRIVATE propfan CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
propfan_bundle(propfan_cli ../lib)
add_dependencies(product propfan_cli)

# The execution provider. It links no ONNX Runtime, and is never unloaded, since the library's threads outlive sessions.
if(PROPFAN_ONNXRUNTIME_ROOT)
  propfan_glob(sources provider)
  add_library(propfan_provider MODULE ${sources})
  propfan_optimize_with_precompiled(propfan_provider 1)
  target_include_directories(propfan_provider PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(propfan_provider SYSTEM PRIVATE ${PROPFAN_ONNXRUNTIME_ROOT}/include/onnxruntime/core/session)
  target_link_libraries(propfan_provider PRIVATE propfan fmt::fmt ${onnx} ${CMAKE_DL_LIBS})
  target_link_options(propfan_provider PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
                      LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/provider_exports.map)
  propfan_bundle(propfan_provider .)
  add_dependencies(product propfan_provider)
endif()

set(PROPFAN_CUDA_FOUND OFF CACHE INTERNAL "Whether the CUDA back end is built")
if(PROPFAN_CUDA)
  include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
endif()
