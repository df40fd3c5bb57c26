# Finds the libraries listed in tools/conda-packages.txt.

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
# Left to the packages below, this would differ between the first run of CMake and later ones.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(GTest CONFIG REQUIRED)

# For libraries that have no CMake package, or one that asks for tools which we do not need.
function(propfan_find_library name header)
  find_library(${name}_LIBRARY ${name} REQUIRED)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  add_library(external::${name} SHARED IMPORTED)
  set_target_properties(external::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

propfan_find_library(dnnl oneapi/dnnl/dnnl.hpp)
propfan_find_library(xxhash xxhash.h)
propfan_find_library(zip zip.h)
