# Run by ctest in place of a project's own CTestTestfile.cmake, with these set before it:
#   rockrun_root       the folder to read
#   rockrun_origin     where that folder was when CMake wrote it
#   rockrun_scratch    a folder to write in
#   rockrun_may_run    whether scripts may start programs
#
# The commands that declare tests are replaced by ones that print their arguments. ctest's own take
# time quadratic in the number of tests, and forget properties of tests that are found only later.

string(ASCII 30 rockrun_rs)
string(ASCII 31 rockrun_us)

# Each record is a kind, a count, and at least that many arguments.
macro(rockrun_logger name kind)
  function(${name})
    set(u "${rockrun_us}")
    # Inside a macro, these names would stand for the macro's own arguments.
    set(a ARG)
    set(more "")
    if(${a}C GREATER 6)
      foreach(at RANGE 6 ${${a}C})
        string(APPEND more "${u}${${a}V${at}}")
      endforeach()
    endif()
    message("${rockrun_rs}${kind}${u}${${a}C}${u}${${a}V0}${u}${${a}V1}${u}${${a}V2}${u}${${a}V3}${u}${${a}V4}${u}${${a}V5}${more}${u}")
  endfunction()
endmacro()

rockrun_logger(add_test test)
rockrun_logger(set_tests_properties properties)
rockrun_logger(set_directory_properties directory)
rockrun_logger(rockrun_enter enter)
rockrun_logger(rockrun_leave leave)
rockrun_logger(rockrun_gtest_stub gtest)
rockrun_logger(rockrun_catch2_stub catch2)
rockrun_logger(rockrun_wants_to_run runs)
rockrun_logger(discover_tests unsupported)

macro(subdirs)
  foreach(rockrun_folder ${ARGV})
    rockrun_enter("${rockrun_folder}")
    _subdirs("${rockrun_folder}")
    rockrun_leave()
  endforeach()
endmacro()

macro(add_subdirectory folder)
  subdirs("${folder}")
endmacro()

if(NOT rockrun_may_run)
  foreach(rockrun_name execute_process exec_program)
    function(${rockrun_name})
      rockrun_wants_to_run("${CMAKE_CURRENT_LIST_FILE}")
      message(FATAL_ERROR "rockrun starts no program while it packs")
    endfunction()
  endforeach()
endif()

# Gives the file to include in place of `file`: the same, or a rewritten copy.
function(rockrun_substitute file)
  set(rockrun_file "${file}" PARENT_SCOPE)
  if(NOT IS_ABSOLUTE "${file}")
    return()
  endif()
  string(REPLACE "${rockrun_origin}/" "${rockrun_root}/" file "${file}")
  if(NOT EXISTS "${file}")
    return()
  endif()
  file(READ "${file}" original)
  string(REPLACE "${rockrun_origin}/" "${rockrun_root}/" text "${original}")
  # A PRE_TEST stub would run its binary. Its arguments are all that is wanted.
  if(text MATCHES "^if\\(EXISTS ([^\n]*)\\)\n.*\n    (gtest|catch)_discover_tests_impl\\((.*)\n    \\)\n.*(  add_test\\([^\n]*_NOT_BUILT[^\n]*\\))")
    string(REPLACE catch catch2 kind "${CMAKE_MATCH_2}")
    set(text "if(EXISTS ${CMAKE_MATCH_1})\nrockrun_${kind}_stub(${CMAKE_MATCH_3})\n")
    string(APPEND text "rockrun_name_list(${CMAKE_MATCH_3})\nelse()\n${CMAKE_MATCH_4}\nendif()\n")
  endif()
  if(NOT text STREQUAL original)
    string(MD5 name "${file}")
    set(file "${rockrun_scratch}/${name}.cmake")
    file(WRITE "${file}" "${text}")
  endif()
  set(rockrun_file "${file}" PARENT_SCOPE)
endfunction()

# Later scripts set properties on a stub's list of tests, for which the binary's path stands.
function(rockrun_name_list)
  cmake_parse_arguments(PARSE_ARGV 0 stub "" "TEST_EXECUTABLE;TEST_LIST" "")
  set(${stub_TEST_LIST} "${stub_TEST_EXECUTABLE}" PARENT_SCOPE)
endfunction()

macro(include file)
  rockrun_substitute("${file}")
  _include("${rockrun_file}" ${ARGN})
endmacro()

subdirs("${rockrun_root}")
