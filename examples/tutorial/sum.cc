#include <vector>

long sum(const std::vector<long>& values) {
  long total = 0;
  for (std::size_t at = 0; at < values.size(); at += 1) total += values[at];
  return total;
}
