# What `cmake --install` copies. The binaries are relocatable as built, so they go as plain files, with no new rpath.

install(DIRECTORY include/propfan DESTINATION include)
install(PROGRAMS $<TARGET_FILE:propfan> DESTINATION lib)
install(PROGRAMS $<TARGET_FILE:propfan_cli> DESTINATION bin)
if(TARGET propfan_cuda)
  install(PROGRAMS $<TARGET_FILE:propfan_cuda> $<TARGET_FILE:propfan_list_gpus> DESTINATION lib)
endif()
if(TARGET propfan_provider)
  install(PROGRAMS $<TARGET_FILE:propfan_provider> DESTINATION lib)
endif()
install(DIRECTORY ${bundle_folder} DESTINATION lib USE_SOURCE_PERMISSIONS
        FILES_MATCHING PATTERN "*.so*" REGEX "/libg(test|mock)" EXCLUDE)
install(FILES LICENSE DESTINATION share/doc/propfan)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(propfan-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/propfan-config.cmake ${PROJECT_BINARY_DIR}/propfan-config-version.cmake
        DESTINATION lib/cmake/propfan)
