// Structs, vectors and variables through emitted headers, on a stream and in a graph.
#define N 2
#include "checks.h"

struct Span {
    float* data;
    int length;
};
struct Particle {
    float position;
    int kind;
    double mass;
};
__constant__ float gain;

__global__ void spans(Span y, Span x, float2 weights) {
    if (threadIdx.x < y.length)
        y.data[threadIdx.x] = weights.x * x.data[threadIdx.x] + weights.y * x.data[x.length - 1];
}

template <int power>
__global__ void particles(double* y, const Particle* all, const int64_t* order) {
    const Particle one = all[order[threadIdx.x]];
    y[threadIdx.x] = gain * one.position * one.kind * (power == 2 ? one.mass * one.mass : one.mass);
}

#if __has_include("spans.cuh")
#include "particles.cuh"
#include "spans.cuh"

int main() {
    Device<float> y{0, 0}, x{1, 2, 3}, d_y{1, 10}, d_x{0, 0, 0};
    Device<float2> d_weights{{0, 0}};
    Span d_y_span{d_y.data, 0};
    Device<Span> d_x_span{{d_x.data, 0}};
    spans_grad::execute_kernel(1, 32, Span{y.data, N}, Span{x.data, 3}, float2{2, 5}, &d_y_span, d_x_span.data,
                               d_weights.data);
    EXPECT(d_x, {2, 20, 55}), EXPECT({d_weights.values()[0].x, d_weights.values()[0].y}, {21, 33});

    const float ten = 10;
    cudaMemcpyToSymbol(gain, &ten, sizeof ten);
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    Device<double> z{0, 0}, d_z{1, 2};
    Device<Particle> all{{2, 1, 3}, {5, 7, 1}}, d_all{{0, 0, 0}, {0, 0, 0}};
    Device<int64_t> order{1, 0};
    const auto step = [&] {
        particles_2_grad::execute_kernel(1, N, 0, stream, z.data, all.data, order.data, d_z.data, d_all.data);
    };
#ifdef __CUDACC__
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    step();
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&runnable, graph, 0);
    cudaGraphLaunch(runnable, stream);
    cudaStreamSynchronize(stream);
    cudaGraphExecDestroy(runnable), cudaGraphDestroy(graph);
#else
    step();
#endif
    const std::vector<Particle> found = d_all.values();
    EXPECT({found[0].position, found[0].mass, found[1].position, found[1].mass, double(found[1].kind)},
           {180, 240, 70, 700, 0});
    cudaStreamDestroy(stream);
    return failures;
}
#endif
