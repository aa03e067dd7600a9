// Failures of the kinds that are hard to reproduce, planted among a thousand cases that pass.
#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <random>

static int cached_limit = 100;

class Ordinary : public testing::TestWithParam<int> {};

TEST_P(Ordinary, Passes) {
  if (GetParam() == 613) cached_limit = 0;
}

INSTANTIATE_TEST_SUITE_P(Many, Ordinary, testing::Range(0, 1000));

// Parameterised suites run after plain ones, so this is one too.
class Order : public testing::TestWithParam<int> {};

TEST_P(Order, TrustsTheCache) { EXPECT_EQ(cached_limit, 100); }

INSTANTIATE_TEST_SUITE_P(Late, Order, testing::Values(0));

TEST(Seed, DrawsABadValue) {
  const char* seed = std::getenv("ROCKRUN_SEED");
  std::mt19937_64 random(seed ? std::strtoull(seed, nullptr, 10) : 1);
  EXPECT_LT(random(), 1000u);
}

TEST(Address, ComparesPointers) {
  int on_stack = 0;
  auto on_heap = std::make_unique<int>();
  EXPECT_EQ(&on_stack, on_heap.get());
}

TEST(Crash, FollowsNull) {
  volatile int* nowhere = nullptr;
  std::cout << "about to write" << std::endl;
  *nowhere = 1;
}

// A replay gets the recorded time.
TEST(Clock, PrintsTheTime) { FAIL() << "it is " << std::chrono::system_clock::now().time_since_epoch().count(); }

// What the host says of itself is not pinned, so this one can never replay byte for byte.
TEST(Host, PrintsItsState) {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/uuid") >> id;
  FAIL() << "it is " << id;
}
