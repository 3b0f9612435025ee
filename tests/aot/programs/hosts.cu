// Host functions that allocate, copy and launch, through Clad's interface and through emitted headers.
#include "checks.h"
#include "clad/Differentiator/Differentiator.h"

__constant__ double gain;

// Reads the element before each, so that the first thread reaches back from its pointer.
__global__ void step(double* next, const double* now, double rate, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) next[i] = now[i] + rate * now[i] * now[i - 1];
}

__global__ void total(double* sum, const double* x, const double* weights, int n) {
    if (threadIdx.x < n) atomicAdd(sum, gain * weights[threadIdx.x] * x[threadIdx.x]);
}

double simulate(const double* start, const double* weights_on_device, double rate, int n, int steps) {
    const size_t bytes = (n + 1) * sizeof(double);
    double *now, *next, *sum, result;
    cudaMalloc(&now, bytes), cudaMalloc(&next, bytes), cudaMalloc(&sum, sizeof result);
    cudaMemcpy(now, start, bytes, cudaMemcpyHostToDevice);
    cudaMemcpy(next, now, bytes, cudaMemcpyDeviceToDevice);
    for (int time = 0; time < steps; ++time) {
        step<<<(n + 31) / 32, 32>>>(next + 1, now + 1, rate / 2, n);
        std::swap(now, next);
    }
    cudaMemset(sum, 0, sizeof result);
    total<<<1, 64>>>(sum, now + 1, weights_on_device, n);
    cudaMemcpy(&result, sum, sizeof result, cudaMemcpyDeviceToHost);
    cudaFree(now), cudaFree(next), cudaFree(sum);
    return result * result;
}

__global__ void square(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }
__global__ void rank(float* y, const float* x, int* count) { y[atomicAdd(count, 1)] = x[threadIdx.x]; }  // 🎲

void on_device(float* y, const float* x, bool ranked) {
    int* count;
    cudaMalloc(&count, sizeof(int));
    cudaMemset(count, 0, sizeof(int));
    if (ranked) rank<<<1, 2>>>(y, x, count);
    else square<<<1, 2>>>(y, x);
    cudaFree(count);
}

// Where it writes depends on what it has written.
void clamp_running(double* x, int n) {
    for (int i = 1; i < n; ++i)
        if (x[i - 1] < 10) x[i] *= x[i - 1];
}

__global__ void weigh(int* out, const int* in, const int* order, int by) {
    out[threadIdx.x] = by * in[order[threadIdx.x]];
}
__global__ void average(float* mean, const int* in, int n) { atomicAdd(mean, float(in[threadIdx.x]) / n); }

int calls = 0;

float with_integers(int* out, const int* in, const int* order, int n) {
    int* all[3];
    float *mean, found;
    for (int at = 0; at < 3; ++at) cudaMalloc(&all[at], 2 * sizeof(int));
    cudaMalloc(&mean, sizeof found), cudaMemset(mean, 0, sizeof found);
    cudaMemcpy(all[1], in, 2 * sizeof(int), cudaMemcpyHostToDevice);
    cudaMemcpy(all[2], order, 2 * sizeof(int), cudaMemcpyHostToDevice);
    weigh<<<1, n>>>(all[0], all[1], all[2], 3 * n);
    average<<<1, n>>>(mean, all[1], n);
    cudaMemcpy(out, all[0], 2 * sizeof(int), cudaMemcpyDeviceToHost);
    cudaMemcpy(&found, mean, sizeof found, cudaMemcpyDeviceToHost);
    for (int* array : all) cudaFree(array);
    cudaFree(mean);
    ++calls;
    return found * n * n;
}

struct Row {
    const float* data;
    float scale;
};

float length_of(Row row) { return row.scale * sqrtf(row.data[0] * row.data[0] + row.data[1] * row.data[1]); }

#if __has_include("simulate.cuh")
#include "length_of.cuh"
#include "on_device.cuh"
#include "simulate.cuh"

int main() {
    const int n = 40, steps = 30;
    const double two = 2;
    cudaMemcpyToSymbol(gain, &two, sizeof two);
    std::vector<double> start(n + 1), d_start(n + 1), again(n + 1), slopes(n + 1);
    for (int i = 0; i <= n; ++i) start[i] = 0.5 * std::sin(i + 1.0);
    Device<double> weights(std::vector<double>(start.rbegin(), start.rend()));

    // The truth is the untouched function's central differences.
    const auto slope = [&](double& x, double& rate) {
        const double before = x, h = 1e-6;
        x = before + h;
        const double above = simulate(start.data(), weights.data, rate, n, steps);
        x = before - h;
        const double below = simulate(start.data(), weights.data, rate, n, steps);
        return x = before, (above - below) / (2 * h);
    };
    double rate = 0.05, d_rate = 0;
    for (int i = 0; i <= n; ++i) slopes[i] = slope(start[i], rate);

    clad::gradient(simulate, "start, rate")
        .execute(start.data(), weights.data, rate, n, steps, d_start.data(), &d_rate);
    EXPECT(d_start, slopes), EXPECT({d_rate}, {slope(rate, rate)});
    Device<double> d_rate_on_device{1};
    const double value =
        simulate_grad::execute(start.data(), weights.data, rate, n, steps, again.data(), d_rate_on_device.data);
    EXPECT(again, slopes), EXPECT(d_rate_on_device, {1 + d_rate});
    EXPECT({value}, {simulate(start.data(), weights.data, rate, n, steps)});

    Device<float> y{0, 0}, x{2, 3}, d_y{1, 10}, d_x{0, 0};
    EXPECT_ERROR("the result of atomicAdd depends on the order",
                 on_device_grad::execute(y.data, x.data, true, d_y.data, d_x.data));
    on_device_grad::execute(y.data, x.data, false, d_y.data, d_x.data);
    EXPECT(y, {4, 9}), EXPECT(d_y, {0, 0}), EXPECT(d_x, {4, 60});
    float on_host[2] = {};
    EXPECT_ERROR("must both be on the GPU", on_device_grad::execute(y.data, x.data, false, d_y.data, on_host));
    EXPECT_ERROR("an adjoint overlaps an array", on_device_grad::execute(y.data, x.data, false, d_y.data, x.data));

    Device<float> all{0, 0, 2, 3, 0, 0, 1, 10, 0, 0};
    float* const at = all.data;
    EXPECT_ERROR("do not overlap likewise", on_device_grad::execute(at, at + 2, false, at + 6, at + 4));
    on_device_grad::execute(rg::sized(at, 2), rg::sized(at + 2, 2), false, at + 6, at + 4);
    EXPECT(all, {4, 9, 2, 3, 4, 60, 0, 0});

    double terms[] = {4, 3, 5}, d_terms[] = {0, 1, 1};
    clad::gradient(clamp_running, "x").execute(terms, 3, d_terms);
    EXPECT({terms[1], d_terms[0], d_terms[1], d_terms[2]}, {12, 3, 4, 1});

    // The result is n * (in[0] + in[1]), and out[i] is 3 * n * in[order[i]].
    int out[2] = {}, in[] = {5, 7}, order[] = {1, 0}, d_out[] = {1, 10}, d_in[2] = {}, d_order[2] = {}, d_n = 0;
    clad::gradient(with_integers).execute(out, in, order, 2, d_out, d_in, d_order, &d_n);
    EXPECT({1. * out[0], 1. * d_out[0], 1. * d_in[0], 1. * d_in[1], 1. * d_order[0], 1. * d_n, 1. * calls},
           {42, 0, 62, 8, 0, 183, 1});

    float sides[] = {3, 4}, d_sides[2] = {};
    Row d_row = {d_sides, 0};
    const float length = length_of_grad::execute(Row{sides, 10}, &d_row);
    EXPECT({length, d_sides[0], d_sides[1], d_row.scale}, {50, 6, 8, 5});
    return failures;
}
#endif
