#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <vector>

static long sum_of_ones(size_t count) {
  std::vector<long> values(count, 1);
  std::inclusive_scan(values.begin(), values.end(), values.begin());
  return values.back();
}

TEST(Smoke, FindsItsCode) { EXPECT_TRUE(std::filesystem::exists("../../.kpack")); }
TEST(Smoke, Scans) { EXPECT_EQ(sum_of_ones(64), 64); }
TEST(Scan, Batched) { EXPECT_EQ(sum_of_ones(1 << 12), 1 << 12); }
TEST(Scan, SerialRun3D) { EXPECT_EQ(sum_of_ones(1 << 18), 1 << 18); }
TEST(Stress, Large) { EXPECT_EQ(sum_of_ones(1 << 22), 1 << 22); }
