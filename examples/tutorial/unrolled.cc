#include <vector>

long sum(const std::vector<long>& values) {
  long total = 0;
  std::size_t at = 0;
  for (; at + 4 <= values.size(); at += 4) total += values[at] + values[at + 1] + values[at + 2] + values[at + 3];
  for (std::size_t rest = 0; rest < 2 && at < values.size(); rest++) total += values[at++];
  return total;
}
