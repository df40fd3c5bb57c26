# Compiler and linker settings that all targets share.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_OPTIMIZE_DEPENDENCIES ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Each target states its own level: code that runs only while an engine is built compiles much faster at -O1.
set(CMAKE_CXX_FLAGS_RELEASE -DNDEBUG)
function(propfan_optimize target level)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O${level}>)
endfunction()

# Designated initialisers leave fields out on purpose, and GCC's dangling-reference check fires on any function that
# takes a temporary and returns a reference.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-dangling-reference -Wno-psabi)
add_compile_options(-pipe -fno-semantic-interposition)

# Binding all symbols at load keeps a library that the process loads later from taking over some of them.
add_link_options(LINKER:--as-needed LINKER:-z,now)

# Arithmetic helpers come from the static libgcc, since the system's shared one may be older than the compiler.
link_libraries(gcc)

# Sets `variable` to the C++ sources in and below `folder`.
function(propfan_glob variable folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
    set(sources ${PROJECT_BINARY_DIR}/empty.cpp)
  endif()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
