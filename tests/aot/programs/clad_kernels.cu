// Kernels through Clad's interface. Every expected value is worked out by hand.
#define N 3
#define result "a macro with the name of something generated"
#include <string>

#include "checks.h"
#include "clad/Differentiator/Differentiator.h"

__global__ void scale(double* out, const double* in, double by) {
    out[threadIdx.x] = by * in[threadIdx.x] * in[threadIdx.x];
}

__global__ void square_in_place(float* x) { x[threadIdx.x] *= x[threadIdx.x]; }

__global__ void reversed(float* out, const float* in) {
    extern __shared__ float row[];
    row[threadIdx.x] = in[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = row[threadIdx.x] * row[blockDim.x - 1 - threadIdx.x];
}

__global__ void mean(float* out, const float* in, const int* table, int n) {
    float sum = 0;
    for (int i = 0; i < n; ++i) sum += in[table[i]];
    *out = sum / n;
}

__global__ void whole_numbers(long* out, const int* in, short offset) {
    __shared__ int products[N];
    int product = 1;
    for (int i = 0; i <= threadIdx.x; ++i) product *= in[i];
    products[threadIdx.x] = product;
    __syncthreads();
    const int own = products[threadIdx.x];
    out[threadIdx.x] = threadIdx.x == 1 ? max(own, 0) - offset : own + offset * offset;
}

__global__ void tally(int* total, const int* in) { atomicAdd(total, in[threadIdx.x] * in[threadIdx.x] / 4); }

namespace physics {
enum class Law { linear, cubic };

template <class Real, Law law>
__global__ void force(Real* out, const Real* in) {
    *out = law == Law::cubic ? *in * *in * *in : 7 * *in;
}

__global__ void twice(float* x) { *x *= 2; }
__global__ void twice(double* x) { *x *= 20; }
}  // namespace physics

__device__ float staircase(float x) { return floorf(x); }
__global__ void quantise(float* out, const float* in) { *out = 3 * staircase(*in); }

namespace clad::custom_derivatives {
__device__ void staircase_pullback(float, float d_y, float* d_x) { *d_x += d_y; }
}  // namespace clad::custom_derivatives

struct Spring {
    float stiffness;
    int power;
    double rest;
};
__constant__ float gain[2];
__global__ void energy(float* out, Spring spring) { *out = gain[1] * spring.stiffness * spring.power * spring.rest; }

template <class Real>
void in_a_template() {
    Device<Real> out{0}, in{2}, d_out{1}, d_in{0};
    clad::gradient(physics::force<Real, physics::Law::cubic>)
        .execute_kernel(1, 1, out.data, in.data, d_out.data, d_in.data);
    EXPECT(d_in, {12});
    clad::gradient(&physics::force<Real, physics::Law::linear>)
        .execute_kernel(1, 1, out.data, in.data, d_in.data, d_out.data);
    EXPECT(d_out, {84});
}

void names_and_forms() {
    Device<double> out{0, 0, 0}, in{1, 2, 3}, d_out{1, 1, 2}, d_in{10, 0, 0}, d_by{0};
    auto every = clad::gradient(scale);
    every.execute_kernel(dim3(1), dim3(N), out.data, in.data, 2, d_out.data, d_in.data, d_by.data);
    EXPECT(out, {2, 8, 18}), EXPECT(d_out, {0, 0, 0}), EXPECT(d_in, {14, 8, 24}), EXPECT(d_by, {23});

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    Device<double> seed{1, 0, 0}, again{0, 1, 0};
    const char* const names = "by, out";
    clad::gradient<clad::opts::disable_tbr>(scale, names)
        .execute_kernel(1, N, 0, stream, out.data, in.data, 1, seed.data, d_by.data);
    EXPECT(d_by, {24});
    clad::gradient(scale, "0, 2").execute_kernel(1, N, 0, 0, out.data, in.data, 1, again.data, d_by.data);
    EXPECT(d_by, {28});
    cudaStreamDestroy(stream);

    Device<float> x{2, 3}, d_x{1, 1};
    clad::gradient(square_in_place, 0).execute_kernel(1, 2, x.data, d_x.data);
    EXPECT(x, {4, 9}), EXPECT(d_x, {4, 6});

    EXPECT_ERROR("it takes 3 adjoints (out, in, by), got 2",
                 every.execute_kernel(1, N, out.data, in.data, 2, d_out.data, d_in.data));
    EXPECT_ERROR("the adjoint of 'by' must point to numbers",
                 every.execute_kernel(1, N, out.data, in.data, 2, d_out.data, d_in.data, d_x.data));
    double on_the_stack = 0;
    int device = 0, reaches_the_host = 0;
    cudaDeviceGetAttribute(&reaches_the_host, cudaDevAttrPageableMemoryAccess, device);
    if (!reaches_the_host)
        EXPECT_ERROR("memory that the GPU can reach",
                     every.execute_kernel(1, N, out.data, in.data, 2, d_out.data, d_in.data, &on_the_stack));
    every.execute(out.data, in.data, 2, d_out.data, d_in.data, d_by.data);
    every.dump();
}

void integers() {
    Device<float> out{0}, in{2, 4, 60}, d_out{1}, d_in{0, 0, 0};
    Device<int> table{2, 0}, d_table{5, 5}, d_n{1};
    clad::gradient(mean).execute_kernel(1, 1, out.data, in.data, table.data, 2, d_out.data, d_in.data, d_table.data,
                                        d_n.data);
    EXPECT(out, {31}), EXPECT(d_in, {0.5, 0, 0.5}), EXPECT(d_table, {5, 5}), EXPECT(d_n, {-14});

    Device<long> products{0, 0, 0}, d_products{1, 10, 100};
    Device<int> factors{2, 3, 5}, d_factors{0, 0, 1};
    Device<short> d_offset{0};
    clad::gradient(whole_numbers)
        .execute_kernel(1, N, products.data, factors.data, 4, d_products.data, d_factors.data, d_offset.data);
    EXPECT(products, {18, 2, 46}), EXPECT(d_products, {0, 0, 0}), EXPECT(d_factors, {1531, 1020, 601}),
        EXPECT(d_offset, {798});

    Device<int> total{0}, d_total{2}, d_terms{0, 0, 0};
    clad::gradient(tally).execute_kernel(1, N, total.data, factors.data, d_total.data, d_terms.data);
    EXPECT(total, {9}), EXPECT(d_total, {2}), EXPECT(d_terms, {2, 3, 5});
}

int main() {
    names_and_forms();
    integers();
    in_a_template<float>();
    in_a_template<double>();

    Device<float> out{0, 0, 0}, in{1, 2.5, 3}, d_out{1, 1, 1}, d_in{0, 0, 0};
    for (const std::string& unseen : std::vector<std::string>{"a statement that the parser cannot read"})
        clad::gradient(reversed, "in, out")
            .execute_kernel(1, N, unseen.size() * sizeof(float), nullptr, out.data, in.data, d_out.data, d_in.data);
    EXPECT(d_in, {6, 5, 2});

    Device<float> one{1}, slope{0};
    clad::gradient(quantise).execute_kernel(1, 1, out.data, in.data + 1, one.data, slope.data);
    EXPECT(out, {6}), EXPECT(slope, {3});

    Device<double> x{1}, d_x{1};
    clad::gradient(static_cast<void (*)(double*)>(physics::twice)).execute_kernel(1, 1, x.data, d_x.data);
    EXPECT(d_x, {20});

    const float gains[] = {0, 10};
    cudaMemcpyToSymbol(gain, gains, sizeof gains);
    Device<Spring> d_spring{{0, 0, 0}};
    clad::gradient(energy).execute_kernel(1, 1, out.data, Spring{2, 3, 5}, slope.data, d_spring.data);
    const Spring found = d_spring.values()[0];
    EXPECT({found.stiffness, double(found.power), found.rest}, {450, 300, 180});
    return failures;
}
