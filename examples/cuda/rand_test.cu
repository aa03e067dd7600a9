#include <curand.h>
#include <gtest/gtest.h>

#include <cstdlib>

__global__ void sum(const float* values, int count, float* total) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) atomicAdd(total, values[at]);
}

static int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

TEST(WithGpu, SeesExactlyOne) { EXPECT_EQ(device_count(), 1); }

TEST(WithoutGpu, SeesNone) { EXPECT_EQ(device_count(), 0); }

class Uniform : public testing::TestWithParam<int> {};

TEST_P(Uniform, HasTheRightMean) {
  const int count = 1 << 18;
  const char* seed = std::getenv("ROCKRUN_SEED");
  float *values, mean;
  ASSERT_EQ(cudaMalloc(&values, (count + 1) * sizeof(float)), cudaSuccess);
  ASSERT_EQ(cudaMemset(values + count, 0, sizeof(float)), cudaSuccess);
  curandGenerator_t generator;
  ASSERT_EQ(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10), CURAND_STATUS_SUCCESS);
  curandSetPseudoRandomGeneratorSeed(generator, (seed ? std::strtoull(seed, nullptr, 10) : 1) + GetParam());
  ASSERT_EQ(curandGenerateUniform(generator, values, count), CURAND_STATUS_SUCCESS);
  sum<<<count / 256, 256>>>(values, count, values + count);
  ASSERT_EQ(cudaMemcpy(&mean, values + count, sizeof mean, cudaMemcpyDeviceToHost), cudaSuccess);
  EXPECT_NEAR(mean / count, 0.5, 0.01);
  curandDestroyGenerator(generator);
  cudaFree(values);
}

INSTANTIATE_TEST_SUITE_P(Streams, Uniform, testing::Range(0, 100));

// Fails on purpose, to have something to replay: `rockrun REF --run-excluded -k Planted`.
TEST(Planted, DISABLED_ForgetsToClearTheTotal) {
  float *values, total;
  ASSERT_EQ(cudaMalloc(&values, 3 * sizeof(float)), cudaSuccess);
  const float host[] = {1, 2, 39};
  cudaMemcpy(values, host, sizeof host, cudaMemcpyHostToDevice);
  sum<<<1, 2>>>(values, 2, values + 2);
  cudaMemcpy(&total, values + 2, sizeof total, cudaMemcpyDeviceToHost);
  EXPECT_EQ(total, 3) << "device memory at " << values << ", host memory at " << &total;
}
