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
target_link_libraries(propfan_python PRIVATE propfan dlpack::dlpack)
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
