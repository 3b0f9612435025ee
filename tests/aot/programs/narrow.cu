// 16-bit adjoints are summed in float across launches. The arrays are on the GPU, or on the host with no known size.
#include <cuda_bf16.h>

#include "checks.h"
#include "clad/Differentiator/Differentiator.h"

using Number = __nv_bfloat16;
constexpr int STEPS = 1024;

__global__ void scale(Number* y, const Number* x, Number by) { *y = Number(float(*x) * float(by)); }

void repeat(Number* y, const Number* x, Number by) {
    Number* own;
    cudaMalloc(&own, sizeof(Number));
    cudaMemcpy(own, x + 1, sizeof(Number), cudaMemcpyDefault);
    for (int t = 0; t < STEPS; ++t) scale<<<1, 1>>>(y + t, own, by);
    cudaFree(own);
}

int main() {
    const std::vector<Number> ones(STEPS, Number(1.f));
    Device<Number> y(ones), d_y(ones);
    Number x[] = {Number(5.f), Number(3.f)}, d_x[] = {Number(7.f), Number(16.f)}, d_by(0.f);
    clad::gradient(repeat).execute(y.data, x, Number(2.f), d_y.data, d_x, &d_by);
    EXPECT({float(d_x[0]), float(d_x[1]), float(d_by), float(d_y.values()[9])}, {7, 16 + 2 * STEPS, 3 * STEPS, 0});
    return failures;
}
