# One entry for each category, and one more for each GPU family that leaves cases out.
add_test(rocscan_quick_suite [[../rocscan_test]] --gtest_filter=Smoke.*)
set_tests_properties(rocscan_quick_suite PROPERTIES LABELS "quick;pre-commit" TIMEOUT 300)

add_test(rocscan_standard_suite [[../rocscan_test]] --gtest_filter=*-Stress.*)
set_tests_properties(rocscan_standard_suite PROPERTIES LABELS "standard;comprehensive" TIMEOUT 1800)

add_test(rocscan_standard_gfx115X_suite [[../rocscan_test]] --gtest_filter=*-Stress.*:*SerialRun3D*)
set_tests_properties(rocscan_standard_gfx115X_suite PROPERTIES LABELS "standard;comprehensive;ex_gpu_gfx115X" TIMEOUT 1800)

add_test(rocscan_full_suite [[../rocscan_test]] --gtest_filter=*)
set_tests_properties(rocscan_full_suite PROPERTIES LABELS "full" TIMEOUT 14400)

add_test(rocscan_code_objects sh -c [[test -s "$ROCM_PATH"/.kpack/rocscan_lib_gfx1151.kpack]])
set_tests_properties(rocscan_code_objects PROPERTIES LABELS "quick;standard;comprehensive;full;quick_exclude")
