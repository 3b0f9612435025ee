// Functions through Clad's interface, on the host and within kernels. The host's part needs no GPU.
#include "clad/Differentiator/Differentiator.h"
#include "checks.h"

double polynomial(double x, double y) { return x * x * y + sin(y); }
float angles(float x, float y) { return atan2f(y, x) + asinhf(x); }
int cube(int n) { return n * n * n; }
void accumulate(const float* terms, float& total, int n) {
    for (int i = 0; i < n; ++i) total *= terms[i];
}
void running_product(double* x, int n) {
    for (int i = 1; i < n; ++i) x[i] *= x[i - 1];
}

__host__ __device__ double halve_until_small(const double* x, double limit) {
    double value = x[0];
    while (value * value > limit) value *= x[1] * value / x[0];
    return value;
}

__global__ void each_thread(const double* x, double* d_x, double* d_limit) {
    double own = 0;
    clad::gradient(halve_until_small).execute(x, threadIdx.x ? 1.0 : 100.0, d_x, &own);
    d_limit[threadIdx.x] = own;
}

#ifdef __CUDACC__
__device__ float own_element(const float* x) { return __expf(x[threadIdx.x]) * x[0]; }
__global__ void each_element(const float* x, float* d_x) { clad::gradient(own_element, "x").execute(x, d_x); }
#endif

void on_the_host() {
    double d_x = 1, d_y = 0;
    auto both = clad::gradient(polynomial);
    both.execute(3, 2, &d_x, &d_y);
    EXPECT({d_x, d_y}, {13, 9 + std::cos(2.0)});
    clad::gradient(polynomial, "y")(1, 0, &d_x);
    EXPECT({d_x}, {15});
    both.execute_kernel(1, 1, 3, 2, &d_x, &d_y);

    float d_across = 0, d_up = 0;
    clad::gradient(angles).execute(0.75, 1, &d_across, &d_up);
    EXPECT({d_across, d_up}, {0.16, 0.48});

    int d_n = 0;
    clad::gradient(cube).execute(4, &d_n);
    EXPECT({double(d_n)}, {48});

    float terms[] = {2, 3, 5}, d_terms[3] = {}, total = 7, d_total = 1;
    clad::gradient(accumulate, "terms, total").execute(terms, total, 3, d_terms, &d_total);
    EXPECT({total, d_total, d_terms[0], d_terms[1], d_terms[2]}, {210, 30, 105, 70, 42});

    double x[] = {2, 3, 5}, seeds[] = {0, 0, 1};
    auto running = clad::gradient(running_product, "x");
    running.execute(x, 3, seeds);
    EXPECT({x[2], seeds[0], seeds[1], seeds[2]}, {30, 15, 10, 6});
    EXPECT_ERROR("'x' overlaps the adjoint of 'x'", running.execute(x, 2, x + 1));

    // Two passes leave x[0] * x[1]^3.
    double start[] = {4, 0.5}, d_start[2] = {};
    clad::gradient(halve_until_small, "x").execute(start, 1, d_start);
    EXPECT({d_start[0], d_start[1]}, {0.125, 3});
}

void in_kernels() {
    Device<double> x{4, 0.5}, d_x{0, 0}, d_limit{1, 1, 1};
    each_thread<<<1, 3>>>(x.data, d_x.data, d_limit.data);
    EXPECT(d_x, {1.25, 6}), EXPECT(d_limit, {0, 0, 0});
#ifdef __CUDACC__
    Device<float> y{2, 0}, d_y{0, 0};
    each_element<<<1, 2>>>(y.data, d_y.data);
    EXPECT(d_y, {3 * std::exp(2.0) + 1, 2});
#endif
}

int main(int count, char**) {
    on_the_host();
    if (count == 1) in_kernels();
    return failures;
}
