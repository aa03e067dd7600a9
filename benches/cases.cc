// A gtest binary whose cases are described by its arguments, for the benchmarks.
//
//   cases COUNT [START_UP_MS [CASE_MS [SLOW_EVERY SLOW_MS]]]
//
// A negative SLOW_EVERY puts that share of slow cases together at the front instead. These variables may be set:
// SUITE_SIZE, the cases in each suite; CRASH_EVERY; and NAME_BYTES, which are added to each name.
#include <gtest/gtest.h>
#include <unistd.h>

struct Sleeper : testing::Test {
  int milliseconds;
  bool crashes;
  Sleeper(int milliseconds, bool crashes) : milliseconds(milliseconds), crashes(crashes) {}
  void TestBody() override {
    if (crashes) abort();
    if (milliseconds) usleep(milliseconds * 1000);
  }
};

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  auto argument = [&](int at) { return at < argc ? atoi(argv[at]) : 0; };
  int count = argument(1), every = argument(4);
  auto variable = [](const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; };
  int suite_size = variable("SUITE_SIZE", 1000), crash_every = variable("CRASH_EVERY", 0);
  std::string padding(variable("NAME_BYTES", 0), 'x');
  usleep(argument(2) * 1000);
  for (int at = 0; at < count; at++) {
    bool slow = every > 0 ? at % every == 0 : every < 0 && at < count / -every;
    int milliseconds = argument(slow ? 5 : 3);
    std::string suite = "Blas" + std::to_string(at / suite_size) + "/Gemm", name = "Strided/f32_M" + std::to_string(at) + "_N64" + padding;
    bool crashes = crash_every && at % crash_every == crash_every / 2;
    testing::RegisterTest(suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [=]() -> Sleeper* { return new Sleeper(milliseconds, crashes); });
  }
  return RUN_ALL_TESTS();
}
