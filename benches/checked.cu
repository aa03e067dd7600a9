// GPU cases of the usual kind: each multiplies two matrices on the GPU, and spends most of its time checking that on the CPU.
#include <gtest/gtest.h>

#include <random>
#include <vector>

__global__ void multiply(const float* a, const float* b, float* product, int side) {
  int row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= side) return;
  float sum = 0;
  for (int at = 0; at < side; at++) sum += a[row * side + at] * b[at * side + column];
  product[row * side + column] = sum;
}

class Gemm : public testing::TestWithParam<int> {};

TEST_P(Gemm, MatchesTheCpu) {
  const int side = 301 + 2 * (GetParam() * 37 % 100), cells = side * side;
  std::mt19937 engine(GetParam());
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> inputs(2 * cells), product(cells);
  for (float& value : inputs) value = uniform(engine);

  float* device;
  ASSERT_EQ(cudaMalloc(&device, 3 * cells * sizeof(float)), cudaSuccess);
  ASSERT_EQ(cudaMemcpy(device, inputs.data(), 2 * cells * sizeof(float), cudaMemcpyHostToDevice), cudaSuccess);
  multiply<<<dim3((side + 127) / 128, side), 128>>>(device, device + cells, device + 2 * cells, side);
  ASSERT_EQ(cudaMemcpy(product.data(), device + 2 * cells, cells * sizeof(float), cudaMemcpyDeviceToHost), cudaSuccess);
  ASSERT_EQ(cudaFree(device), cudaSuccess);

  for (int row = 0; row < side; row++) {
    for (int column = 0; column < side; column++) {
      double sum = 0;
      for (int at = 0; at < side; at++) sum += double(inputs[row * side + at]) * inputs[cells + at * side + column];
      ASSERT_NEAR(product[row * side + column], sum, 1e-3);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sizes, Gemm, testing::Range(0, 300));
