# One GoogleTest program for the internals and the C++ API. pytest runs it through test_cpp.py.

propfan_glob(sources cpp)
add_executable(propfan_tests ${sources} ${PROJECT_SOURCE_DIR}/src/backends/cuda/tuning/forecast.cpp)
propfan_optimize(propfan_tests 0)
target_link_libraries(propfan_tests PRIVATE propfan propfan_internal GTest::gmock GTest::gtest GTest::gtest_main)
propfan_bundle(propfan_tests ../lib)
set_source_files_properties(cpp/operators_page_test.cpp PROPERTIES
  COMPILE_DEFINITIONS PROPFAN_DOCS="${PROJECT_SOURCE_DIR}/docs")
set_source_files_properties(cpp/concurrency_test.cpp cpp/context_test.cpp PROPERTIES
  COMPILE_DEFINITIONS PROPFAN_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

# A program of its own, since it replaces the allocation functions.
add_executable(propfan_failing_allocations faults/failing_allocations.cpp)
propfan_optimize(propfan_failing_allocations 0)
target_link_libraries(propfan_failing_allocations PRIVATE propfan)
propfan_bundle(propfan_failing_allocations ../lib)

# The module that runs the GPU's generated kernels on the host; support/emulator.py loads it.
if(TARGET propfan_cuda)
  propfan_glob(sources emulator)
  add_library(propfan_emulator MODULE ${sources})
  propfan_optimize_with_precompiled(propfan_emulator 1)
  set_source_files_properties(emulator/host_compiler.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS "PROPFAN_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";PROPFAN_SOURCES=\"${PROJECT_SOURCE_DIR}\"")
  target_link_libraries(propfan_emulator PRIVATE propfan_cuda_objects)
  target_link_options(propfan_emulator PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/cuda_exports.map)
  list(TRANSFORM PROPFAN_CUDA_ROOT APPEND /lib OUTPUT_VARIABLE cuda_libraries)
  propfan_bundle(propfan_emulator . ${cuda_libraries})
endif()
