# A script that writes OUTPUT, the C++ file behind src/backends/cuda/driver/embedded.h, from the list of files in SOURCES.

set(entries "")
foreach(path IN LISTS SOURCES)
  string(REGEX REPLACE "^.*/(kernels|core|ir)/" "" name ${path})
  file(READ ${path} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(READ ${CMAKE_CURRENT_LIST_DIR}/embedded.cpp.in template)
string(REPLACE "@entries@" "${entries}" generated "${template}")
file(WRITE ${OUTPUT} "${generated}")
