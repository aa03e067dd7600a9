// A gtest binary whose cases are described by its arguments, for the benchmarks.
//
//   cases COUNT [START_UP_MS [CASE_MS [SLOW_EVERY SLOW_MS]]]
//
// A negative SLOW_EVERY puts that share of slow cases together at the front instead.
#include <gtest/gtest.h>
#include <unistd.h>

struct Sleeper : testing::Test {
  int milliseconds;
  explicit Sleeper(int milliseconds) : milliseconds(milliseconds) {}
  void TestBody() override {
    if (milliseconds) usleep(milliseconds * 1000);
  }
};

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  auto argument = [&](int at) { return at < argc ? atoi(argv[at]) : 0; };
  int count = argument(1), every = argument(4);
  usleep(argument(2) * 1000);
  for (int at = 0; at < count; at++) {
    bool slow = every > 0 ? at % every == 0 : every < 0 && at < count / -every;
    int milliseconds = argument(slow ? 5 : 3);
    std::string suite = "Blas" + std::to_string(at / 1000) + "/Gemm", name = "Strided/f32_M" + std::to_string(at) + "_N64";
    testing::RegisterTest(suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [=]() -> Sleeper* { return new Sleeper(milliseconds); });
  }
  return RUN_ALL_TESTS();
}
