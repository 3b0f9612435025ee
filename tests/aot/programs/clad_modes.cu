// Clad's other modes, and its other subjects, against closed forms.
#include "checks.h"
#include "clad/Differentiator/Differentiator.h"

double product(double x, float y) { return x * x * x * y * y; }
__host__ __device__ float wave(float x, float k) { return sinf(k * x); }
double cubic(double x, const double* p) { return x * x * p[0] * p[1] + p[1] * p[1] * p[1]; }

double through(double x, double* kept) {
    kept[0] = x * x;
    for (int i = 1; i < 3; ++i) kept[i] = kept[i - 1] * x;
    return kept[2];
}

void polar(double r, double angle, double* _clad_out_point) {
    _clad_out_point[0] = r * cos(angle), _clad_out_point[1] = r * sin(angle);
}

void shear(float k, float* point) { point[0] += k * point[1] * point[1]; }

__global__ void scale(float* y, const float* x, float k, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = k * k * x[i] * x[i];
}

float launching(float k, float x) {
    float *in, *out, y;
    cudaMalloc(&in, sizeof x), cudaMalloc(&out, sizeof x);
    cudaMemcpy(in, &x, sizeof x, cudaMemcpyHostToDevice);
    scale<<<1, 32>>>(out, in, k, 1);
    cudaMemcpy(&y, out, sizeof y, cudaMemcpyDeviceToHost);
    cudaFree(in), cudaFree(out);
    return y;
}

void launching_in_place(float k, float* x) { x[0] = launching(k, x[0]); }

__global__ void slope_of_wave(float* out) { *out = clad::differentiate(wave, "x").execute(0, 3); }

double energy(const std::vector<double>& x, std::vector<double>& squares, std::vector<int> order) {
    double sum = 0;
    for (size_t i = 0; i < x.size(); ++i) sum += squares[i] = x[order[i]] * x[order[i]];
    return sum;
}

struct Spring {
    double stiffness, rest;
    double operator()(double x) const { return stiffness * (x - rest) * (x - rest); }
};

struct Counting {
    int calls = 0;
    float operator()(float x) { return ++calls, x * x; }
};

void forward_mode() {
    EXPECT({clad::differentiate(product, "x").execute(2, 3), clad::differentiate(product, 1)(2, 3)}, {108, 48});
    double kept[3];
    EXPECT({clad::differentiate(through, "x").execute(2, kept), kept[2]}, {32, 16});
    EXPECT({clad::differentiate(launching, "k").execute(2, 3)}, {36});

    Device<float> x = {1, 2}, y = {0, 0}, d_x = {1, 0}, d_y = {7, 7};
    const auto tangents = clad::differentiate(scale, "y, x, k");
    tangents.execute_kernel(1, 32, y.data, x.data, 3, 2, d_y.data, d_x.data, 0.5);
    EXPECT(y, {9, 36}), EXPECT(d_y, {21, 12});
    tangents.execute_kernel(1, 32, 0, cudaStream_t(), y.data, x.data, 3, 2, d_y.data, d_x.data, 0);
    EXPECT(d_y, {18, 0});
    EXPECT_ERROR("overlaps", tangents.execute_kernel(1, 32, y.data, x.data, 3, 2, y.data, d_x.data, 0));
    EXPECT_ERROR("a value of", tangents.execute_kernel(1, 32, y.data, x.data, 3, 2, d_y.data, d_x.data, d_x.data));
    slope_of_wave<<<1, 1>>>(y.data);
    EXPECT(y, {3});
}

void hessians() {
    std::vector<double> two(4), three(9), again(4);
    clad::hessian(product).execute(2, 3, two.data());
    EXPECT(two, {108, 72, 72, 16});
    const double p[] = {3, 5};
    clad::hessian(cubic, "x, p[0:1]").execute(2, p, clad::array_ref<double>(three.data(), 9));
    EXPECT(three, {30, 20, 12, 20, 0, 4, 12, 4, 30});
    EXPECT_ERROR("has 8 bytes, and needs 16", clad::hessian(cubic, "p[0:0]").execute(2, p, three.data()));
    clad::hessian(launching).execute(2, 3, again.data());
    EXPECT(again, {18, 24, 24, 8});
}

void jacobians() {
    double point[2];
    clad::matrix<double> slopes(2, 2), narrow(2, 1);
    const auto of_polar = clad::jacobian(polar);
    of_polar.execute(2, 0.5, point, &slopes);
    EXPECT({slopes[0][0], slopes[0][1], slopes[1][0], slopes(1, 1)}, {cos(0.5), -2 * sin(0.5), sin(0.5), 2 * cos(0.5)});
    EXPECT({point[0]}, {2 * cos(0.5)});
    EXPECT_ERROR("needs 2 columns", of_polar.execute(2, 0.5, point, &narrow));

    float moved[] = {1, 3};
    clad::matrix<float> own(2, 3), one(1, 2);
    clad::jacobian(shear).execute(2, moved, &own);
    EXPECT({own[0][0], own[0][1], own[0][2], own[1][0], own[1][1], own[1][2], moved[0]}, {9, 1, 12, 0, 0, 1, 19});
    clad::jacobian(launching_in_place).execute(2, moved + 1, &one);
    EXPECT({one[0][0], one[0][1], moved[1]}, {36, 24, 36});
}

void objects() {
    Spring spring = {3, 1}, d_spring = {};
    double d_x = 0, curvature = 0;
    const auto gradient = clad::gradient(&spring);
    spring.stiffness = 4;
    gradient.execute(3, &d_spring, &d_x);
    clad::hessian(spring).execute(3, &curvature);
    EXPECT({d_spring.stiffness, d_spring.rest, d_x, clad::differentiate(spring, "x")(3), curvature}, {4, -16, 16, 16, 8});

    Counting counting, d_counting;
    float d_float = 0;
    clad::gradient(counting).execute(3, &d_counting, &d_float);
    EXPECT({d_float, double(counting.calls)}, {6, 1});

    double d_a = 0, d_b = 0, weight = 5;
    clad::gradient([](double a, double b) { return a * a * b; }).execute(2, 3, &d_a, &d_b);
    EXPECT({d_a, d_b}, {12, 4});
    const auto weighted = [&](double a, double b) { return weight * a * b; };
    const auto of_b = clad::gradient(
        weighted,
        "b"
    );
    weight = 7, d_b = 0;
    of_b.execute(2, 3, &d_b);
    EXPECT({d_b}, {14});
}

void vectors() {
    std::vector<double> x = {2, 3}, squares(2), d_x(2), d_squares = {1, 0}, few(1);
    const auto gradient = clad::gradient(energy, "x, squares");
    gradient.execute(x, squares, {1, 0}, &d_x, &d_squares);
    EXPECT(squares, {9, 4}), EXPECT(d_x, {4, 12}), EXPECT(d_squares, {0, 0});
    EXPECT_ERROR("has 8 bytes, and needs 16", gradient.execute(x, squares, {1, 0}, &few, &d_squares));
    EXPECT_ERROR("the address of a vector", gradient.execute(x, squares, {1, 0}, d_x.data(), &d_squares));
}

void helpers() {
    Spring spring = {3, 1};
    std::vector<Spring> springs = {spring, spring};
    clad::restore_tracker tracker;
    tracker.store(spring.rest), spring.rest = 2, tracker.store(spring.rest);
    clad::zero_init(spring), clad::zero_init(springs), tracker.restore();
    EXPECT({spring.stiffness, spring.rest, springs[1].rest, double(springs.size())}, {0, 1, 0, 2});
}

int main() {
    forward_mode(), hessians(), jacobians(), objects(), vectors(), helpers();
    return failures;
}
