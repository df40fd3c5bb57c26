# Gives the binaries private copies of their libraries, in lib/propfan, so that the build folder runs anywhere.

set(bundle_folder ${PROJECT_BINARY_DIR}/lib/propfan)
set(bundle_script ${PROJECT_SOURCE_DIR}/tools/bundle.py)
set(bundle_stamp ${PROJECT_BINARY_DIR}/bundle.stamp)

if(PROPFAN_BUNDLE)
  set(libraries ONNX::onnx protobuf::libprotobuf external::dnnl external::xxhash external::zip hwy::hwy fmt::fmt
                re2::re2 GTest::gmock GTest::gtest_main)
  list(TRANSFORM libraries REPLACE "(.+)" "$<TARGET_FILE:\\1>")
  add_custom_command(
    OUTPUT ${bundle_stamp}
    COMMAND Python::Interpreter ${bundle_script} collect ${bundle_folder} ${libraries}
    COMMAND ${CMAKE_COMMAND} -E touch ${bundle_stamp}
    DEPENDS ${bundle_script}
    COMMENT "Copying the libraries that the build needs"
    VERBATIM)
  add_custom_target(propfan_bundle DEPENDS ${bundle_stamp})
else()
  # The linker looks for what libpropfan.so needs inside its sysroot, where it is not.
  add_link_options(LINKER:-rpath-link,$<TARGET_FILE_DIR:ONNX::onnx>)
endif()

# `to_lib` leads from the target's folder to lib/. Further arguments are more folders in which it looks for libraries.
function(propfan_bundle target to_lib)
  if(PROPFAN_BUNDLE)
    string(JOIN ":" rpath "$ORIGIN/${to_lib}" "$ORIGIN/${to_lib}/propfan" ${ARGN})
    add_dependencies(${target} propfan_bundle)
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${bundle_stamp})
    add_custom_command(TARGET ${target} POST_BUILD
      COMMAND Python::Interpreter ${bundle_script} attach ${bundle_folder} $<TARGET_FILE:${target}> ${rpath} VERBATIM)
  endif()
endfunction()
