# Precompiles the standard headers that nearly every file includes, which saves about a quarter of a build's time.

set(standard_headers algorithm array atomic bit charconv chrono cmath cstring filesystem functional limits map memory
                     mutex numeric optional set span stdexcept string string_view unordered_map variant vector)
list(TRANSFORM standard_headers REPLACE "(.+)" "<\\1>")

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/precompiled.cpp CONTENT "")

# GCC takes a precompiled header only with the flags that it was made with, so each level has its own.
foreach(level IN ITEMS 1 2)
  set(name propfan_precompiled_${level})
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/precompiled.cpp)
  propfan_optimize(${name} ${level})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  target_precompile_headers(${name} PRIVATE ${standard_headers})
  # GCC never writes the same one twice. ccache hashes this file in its place, so that checkouts share their objects.
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/CMakeFiles/${name}.dir/cmake_pch.hxx.gch.sum CONTENT "${standard_headers}")
endforeach()

function(propfan_optimize_with_precompiled target level)
  propfan_optimize(${target} ${level})
  target_compile_options(${target} PRIVATE -fPIC)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  target_precompile_headers(${target} REUSE_FROM propfan_precompiled_${level})
endfunction()
