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

# A PRE_TEST stub would run its binary, unless it finds the list that an earlier ctest has left. Its
# arguments are all that is wanted, so this rewrites it in the text that `variable` holds. The lines
# around it are kept, since a project that installs its stubs may work out their paths there.
function(rockrun_disarm_stub variable)
  set(text "${${variable}}")
  set(if_built "(if\\(EXISTS [^\n]*\\)\n)  if\\(")
  set(call "(gtest|catch)_discover_tests_impl\\((.*)\n *\\)\n")
  set(if_not_built "(else\\(\\)\n  add_test\\([^\n]*_NOT_BUILT)")
  if(NOT text MATCHES "${if_built}(.*\n)${if_not_built}")
    return()
  endif()
  set(stub "${CMAKE_MATCH_0}")
  set(before "${CMAKE_MATCH_1}")
  set(body "${CMAKE_MATCH_2}")
  set(after "${CMAKE_MATCH_3}")
  # Since CMake 4.4, GoogleTest's call is in a file of its own.
  if(body MATCHES "\n    include\\(\"([^\n]*_discovery[^/\n]*)\"\\)\n  endif")
    file(READ "${CMAKE_MATCH_1}" body)
    string(REPLACE "${rockrun_origin}/" "${rockrun_root}/" body "${body}")
  endif()
  if(NOT body MATCHES "${call}")
    return()
  endif()
  string(REPLACE catch catch2 kind "${CMAKE_MATCH_1}")
  set(calls "rockrun_${kind}_stub(${CMAKE_MATCH_2})\nrockrun_name_list(${CMAKE_MATCH_2})\n")
  string(REPLACE "${stub}" "${before}${calls}${after}" text "${text}")
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

# Gives the file to include in place of `file`: the same, or a rewritten copy.
function(rockrun_substitute file)
  set(rockrun_file "${file}" PARENT_SCOPE)
  string(REPLACE "${rockrun_origin}/" "${rockrun_root}/" file "${file}")
  set(path "${file}")
  if(NOT IS_ABSOLUTE "${file}")
    # ctest looks in its working folder, which is that of the test file being read, and not in the
    # folder of the script that includes. None of its variables holds that folder.
    get_filename_component(working_folder /proc/self/cwd REALPATH)
    set(path "${working_folder}/${file}")
  endif()
  if(NOT EXISTS "${path}" OR IS_DIRECTORY "${path}")
    return()
  endif()
  file(READ "${path}" original)
  string(REPLACE "${rockrun_origin}/" "${rockrun_root}/" text "${original}")
  rockrun_disarm_stub(text)
  if(NOT text STREQUAL original)
    # The copy must find the files that lie beside the original.
    get_filename_component(folder "${file}" DIRECTORY)
    set(location "set(CMAKE_CURRENT_LIST_FILE [=====[${file}]=====])\n")
    string(APPEND location "set(CMAKE_CURRENT_LIST_DIR [=====[${folder}]=====])\n")
    string(MD5 name "${path}")
    set(file "${rockrun_scratch}/${name}.cmake")
    file(WRITE "${file}" "${location}${text}")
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
