#include "scan.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <random>

TEST(Scan, Empty) { EXPECT_TRUE(inclusive_scan({}).empty()); }

TEST(Scan, Small) { EXPECT_EQ(inclusive_scan({3, 1, 4}), (std::vector<long>{3, 4, 8})); }

class Random : public testing::TestWithParam<size_t> {};

TEST_P(Random, MatchesTheStandardLibrary) {
  const char* seed = std::getenv("ROCKRUN_SEED");
  std::mt19937 random(seed ? std::strtoul(seed, nullptr, 10) : 1);
  std::vector<long> input(GetParam()), expected(GetParam());
  for (long& value : input) value = random() % 1000;
  std::partial_sum(input.begin(), input.end(), expected.begin());
  EXPECT_EQ(inclusive_scan(input), expected);
}

INSTANTIATE_TEST_SUITE_P(Sizes, Random, testing::Values(1, 2, 63, 64, 65, 1000, 100000), testing::PrintToStringParamName());

TEST(Scan, Huge) { EXPECT_EQ(inclusive_scan(std::vector<long>(1L << 28, 1)).back(), 1L << 28); }
