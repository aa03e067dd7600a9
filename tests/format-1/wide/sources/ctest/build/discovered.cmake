if(EXISTS "/sample/build/bin/gtest")
  if(TRUE)
    gtest_discover_tests_impl(
      TEST_EXECUTABLE /sample/build/bin/gtest
      TEST_EXTRA_ARGS "D.pass;D.skip"
      TEST_WORKING_DIR /sample/build
      TEST_LIST gtest_TESTS
    )
  endif()
else()
  add_test(gtest_NOT_BUILT gtest_NOT_BUILT)
endif()
