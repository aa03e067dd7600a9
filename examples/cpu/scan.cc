#include "scan.h"

std::vector<long> inclusive_scan(const std::vector<long>& input) {
  std::vector<long> sums = input;
  for (std::size_t step = 1; step < sums.size(); step *= 2)
    for (std::size_t at = sums.size() - 1; at >= step; at--) sums[at] += sums[at - step];
  return sums;
}
