# The Python package, assembled in the build folder's python/propfan.

find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_package(dlpack CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/propfan)

# A domain of our own keeps nanobind's state apart from that of other modules, such as onnx.
propfan_glob(sources native)
nanobind_add_module(propfan_python STABLE_ABI NB_DOMAIN propfan NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
set_target_properties(propfan_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
propfan_optimize(propfan_python 1)
propfan_optimize(nanobind-static-abi3 1)
target_link_libraries(propfan_python PRIVATE propfan dlpack::dlpack external::xxhash)
propfan_bundle(propfan_python ../../lib)

file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/propfan CONFIGURE_DEPENDS propfan/*.py propfan/*.pyi propfan/py.typed)
foreach(file IN LISTS files)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/propfan/${file})
  add_custom_command(OUTPUT ${package}/${file} COMMAND ${CMAKE_COMMAND} -E copy ${source} ${package}/${file}
                     DEPENDS ${source} COMMENT "Copying ${file}")
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(propfan_python_files DEPENDS ${copies})
add_dependencies(propfan_python propfan_python_files)
add_dependencies(product propfan_python)

# torch.compile finds its back ends among the entry points. The name keeps pip from taking this for an installed wheel.
set(information ${PROJECT_BINARY_DIR}/python/propfan_build-${PROJECT_VERSION}.dist-info)
file(CONFIGURE OUTPUT ${information}/METADATA
     CONTENT "Metadata-Version: 2.4\nName: propfan-build\nVersion: ${PROJECT_VERSION}\n")
configure_file(entry_points.txt ${information}/entry_points.txt COPYONLY)

# nanobind has the stable ABI from Python 3.12 on. Its CMake functions serve one Python, so this does their job for 3.11.
if(PROPFAN_PYTHON311_ROOT)
  add_library(propfan_python311 MODULE EXCLUDE_FROM_ALL ${sources} ${NB_DIR}/src/nb_combined.cpp)
  set_target_properties(propfan_python311 PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX .cpython-311-x86_64-linux-gnu.so
    LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
  propfan_optimize(propfan_python311 1)
  target_compile_options(propfan_python311 PRIVATE -fno-strict-aliasing)
  target_compile_definitions(propfan_python311 PRIVATE NB_DOMAIN=propfan)
  target_include_directories(propfan_python311 SYSTEM PRIVATE
    ${PROPFAN_PYTHON311_ROOT}/include/python3.11 ${NB_DIR}/include ${NB_DIR}/ext/robin_map/include)
  target_link_libraries(propfan_python311 PRIVATE propfan dlpack::dlpack external::xxhash)
  propfan_bundle(propfan_python311 ../../lib)
  add_dependencies(propfan_python311 propfan_python_files)
endif()
