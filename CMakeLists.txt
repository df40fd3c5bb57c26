# Builds the library, the command, the CUDA module, the Python module and the C++ tests. ./dev build drives it.
cmake_minimum_required(VERSION 3.28)
project(propfan VERSION 0.1.0 DESCRIPTION "An ONNX inference engine for NVIDIA GPUs and CPUs" LANGUAGES CXX)

option(PROPFAN_CUDA "Build the CUDA back end if the headers of CUDA 13 and cuDNN 9 are found" ON)
option(PROPFAN_BUNDLE "Give the binaries private copies of the libraries that they need" ON)
set(PROPFAN_CUDA_ROOT "" CACHE PATH "A folder with CUDA and cuDNN, for when the system has none")
set(PROPFAN_ONNXRUNTIME_ROOT "" CACHE PATH "A folder with ONNX Runtime's headers, to build the execution provider")
set(PROPFAN_PYTHON311_ROOT "" CACHE PATH "A folder with Python 3.11, to build the module for that version too")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/precompile.cmake)
include(cmake/bundle.cmake)

# Everything that a user runs, without the tests.
add_custom_target(product)

add_subdirectory(src)
add_subdirectory(python)
add_subdirectory(tests)
include(cmake/install.cmake)
