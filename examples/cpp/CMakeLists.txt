# Programs that use an unpacked Propfan archive: cmake -B build -DCMAKE_PREFIX_PATH=/path/to/propfan
cmake_minimum_required(VERSION 3.17)
project(classify LANGUAGES CXX)

find_package(propfan 0.1 REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE propfan::propfan)

add_executable(host host.cpp)
target_link_libraries(host PRIVATE propfan::propfan)
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(host PRIVATE WITH_CUDA)
  target_link_libraries(host PRIVATE CUDA::cudart)
endif()
