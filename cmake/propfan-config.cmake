# find_package(propfan) reads this from lib/cmake/propfan, and defines propfan::propfan.

if(NOT TARGET propfan::propfan)
  get_filename_component(_propfan_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(propfan::propfan SHARED IMPORTED)
  set_target_properties(propfan::propfan PROPERTIES
    IMPORTED_LOCATION "${_propfan_root}/lib/libpropfan.so"
    IMPORTED_SONAME libpropfan.so
    INTERFACE_INCLUDE_DIRECTORIES "${_propfan_root}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20)
  unset(_propfan_root)
endif()
