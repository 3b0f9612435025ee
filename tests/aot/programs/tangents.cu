// Headers from `emit --forward`, and vectors as parameters, against closed forms.
#include <vector>

__global__ void square(float* y, const float* x, float k, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = k * x[i] * x[i];
}

float total(const std::vector<float>& x, float k) {
    const int n = x.size();
    float *in, *out, sum = 0;
    std::vector<float> y(n);
    cudaMalloc(&in, n * sizeof(float)), cudaMalloc(&out, n * sizeof(float));
    cudaMemcpy(in, x.data(), n * sizeof(float), cudaMemcpyHostToDevice);
    square<<<1, 32>>>(out, in, k, n);
    cudaMemcpy(y.data(), out, n * sizeof(float), cudaMemcpyDeviceToHost);
    cudaFree(in), cudaFree(out);
    for (float one : y) sum += one;
    return sum;
}

double power(double x, double* kept) {
    kept[0] = x;
    for (int i = 1; i < 3; ++i) kept[i] = kept[i - 1] * x;
    return kept[2];
}

#if __has_include("square.cuh")
#include "checks.h"
#include "power.cuh"
#include "square.cuh"
#include "total.cuh"
#include "total_grad.cuh"

int main() {
    Device<float> x = {1, 2}, y = {0, 0}, d_x = {1, 0}, d_y = {7, 7};
    square_tangent::execute_kernel(1, 32, y.data, x.data, 3, 2, d_y.data, d_x.data, 0.5f);
    EXPECT(y, {3, 12}), EXPECT(d_y, {6.5, 2});

    std::vector<float> values = {1, 2}, direction = {0, 1}, d_values(2);
    EXPECT({total_tangent::execute(values, 3, direction, 1)}, {17});
    float d_k = 0;
    EXPECT({total_grad::execute(values, 3, &d_values, &d_k), d_values[0], d_values[1], d_k}, {15, 6, 12, 5});
    direction.pop_back();
    EXPECT_ERROR("past the end of 'd_x", total_tangent::execute(values, 3, direction, 1));

    double kept[3];
    EXPECT({power_tangent::execute(2, rg::sized(kept, 3), 1), kept[2]}, {12, 8});
    EXPECT_ERROR("pass rg::sized", power_tangent::execute(2, kept, 1));
    return failures;
}
#endif
