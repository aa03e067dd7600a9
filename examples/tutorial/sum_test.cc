#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

long sum(const std::vector<long>& values);

TEST(Sum, Empty) { EXPECT_EQ(sum({}), 0); }

class Random : public testing::TestWithParam<int> {};

// It draws another length in every run, as many real tests do.
TEST_P(Random, MatchesAccumulate) {
  std::vector<long> values(std::random_device{}() % 1000);
  std::iota(values.begin(), values.end(), GetParam());
  EXPECT_EQ(sum(values), std::accumulate(values.begin(), values.end(), 0L)) << "with " << values.size() << " values";
}

INSTANTIATE_TEST_SUITE_P(Sum, Random, testing::Range(0, 60));
