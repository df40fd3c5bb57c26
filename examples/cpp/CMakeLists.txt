# A program that uses an unpacked Propfan archive: cmake -B build -DCMAKE_PREFIX_PATH=/path/to/propfan
cmake_minimum_required(VERSION 3.16)
project(classify LANGUAGES CXX)

find_package(propfan 0.1 REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE propfan::propfan)
