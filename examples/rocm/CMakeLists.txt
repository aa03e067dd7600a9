# Installs a tree laid out as ROCm's are: binaries in bin/, and their CTest file in bin/<Component>/.
cmake_minimum_required(VERSION 3.20)
project(rocscan CXX)
find_package(GTest REQUIRED)

add_executable(rocscan_test rocscan_test.cc)
target_link_libraries(rocscan_test GTest::gtest_main)
install(TARGETS rocscan_test)
install(FILES installed_tests.cmake DESTINATION bin/rocscan RENAME CTestTestfile.cmake)
install(FILES rocscan.kpack DESTINATION .kpack RENAME rocscan_lib_gfx1151.kpack)
