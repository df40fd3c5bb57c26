# Fails the build if a folder of src/ includes from one that it may not.

file(GLOB_RECURSE checked CONFIGURE_DEPENDS *.cpp *.h)
set(script ${PROJECT_SOURCE_DIR}/cmake/check_includes.cmake)
add_custom_command(OUTPUT include_order.stamp
                   COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -P ${script}
                   COMMAND ${CMAKE_COMMAND} -E touch include_order.stamp
                   DEPENDS ${checked} ${script}
                   COMMENT "Checking the order of includes")
add_custom_target(propfan_include_order ALL DEPENDS include_order.stamp)
add_dependencies(product propfan_include_order)
