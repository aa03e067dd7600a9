#pragma once
#include <vector>

// Each element of the result is the sum of the input up to and including it.
std::vector<long> inclusive_scan(const std::vector<long>& input);
