cmake_minimum_required(VERSION 3.20)
project(scan CXX)
find_package(GTest REQUIRED)

add_library(scan SHARED scan.cc)
add_executable(scan_test scan_test.cc)
target_link_libraries(scan_test scan GTest::gtest_main)
set_target_properties(scan_test PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS scan scan_test LIBRARY DESTINATION lib)
