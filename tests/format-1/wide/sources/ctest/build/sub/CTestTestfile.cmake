add_test(below true)
