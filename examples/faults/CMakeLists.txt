cmake_minimum_required(VERSION 3.20)
project(faults CXX)
find_package(GTest REQUIRED)

add_executable(faults_test faults_test.cc)
target_compile_options(faults_test PRIVATE -g -O0)
target_link_libraries(faults_test GTest::gtest_main)
install(TARGETS faults_test)
