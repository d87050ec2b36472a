# rucx under the names of UCX's package: the targets ucx::ucp, ucx::uct and ucx::ucs.

get_filename_component(_rucx_prefix "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
get_filename_component(UCX_LIBRARIES "${_rucx_prefix}" DIRECTORY)
get_filename_component(_rucx_prefix "${UCX_LIBRARIES}" DIRECTORY)
set(UCX_INCLUDE_DIRS "${_rucx_prefix}/include")

foreach(_rucx_name IN ITEMS ucp uct ucs)
  if(NOT TARGET ucx::${_rucx_name})
    add_library(ucx::${_rucx_name} SHARED IMPORTED)
    set_property(TARGET ucx::${_rucx_name} PROPERTY IMPORTED_LOCATION "${UCX_LIBRARIES}/lib${_rucx_name}.so")
    set_property(TARGET ucx::${_rucx_name} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}")
  endif()
endforeach()
unset(_rucx_prefix)
