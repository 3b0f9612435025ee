// An ordinary PyTorch extension: a bilateral filter with 5 × 5 learnt weights. `train_extension.py` loads it.
#include <torch/extension.h>

constexpr int RADIUS = 2, SIDE = 2 * RADIUS + 1;

template <class T>
__global__ void bilateral_kernel(T* out, const T* image, const T* weights, const T* sharpness, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    T centre = image[y * width + x], sum = 0, total = 0;
    for (int tap = 0; tap < SIDE * SIDE; ++tap) {
        int row = y + tap / SIDE - RADIUS, column = x + tap % SIDE - RADIUS;
        if (row < 0 || column < 0 || row >= height || column >= width) continue;
        T value = image[row * width + column];
        T weight = weights[tap] * exp(-*sharpness * (value - centre) * (value - centre));
        sum += weight * value, total += weight;
    }
    out[y * width + x] = sum / total;
}

torch::Tensor bilateral(torch::Tensor image, torch::Tensor weights, torch::Tensor sharpness) {
    TORCH_CHECK(image.is_cuda() && image.dim() == 2, "the image must be a CUDA tensor with two axes");
    TORCH_CHECK(weights.numel() == SIDE * SIDE, "there must be ", SIDE * SIDE, " weights");
    image = image.contiguous(), weights = weights.contiguous();
    auto out = torch::empty_like(image);
    dim3 block(16, 16), grid((image.size(1) + 15) / 16, (image.size(0) + 15) / 16);
    AT_DISPATCH_FLOATING_TYPES(image.scalar_type(), "bilateral", [&] {
        bilateral_kernel<<<grid, block>>>(out.data_ptr<scalar_t>(), image.data_ptr<scalar_t>(),
                                          weights.data_ptr<scalar_t>(), sharpness.data_ptr<scalar_t>(),
                                          image.size(0), image.size(1));
    });
    return out;
}

// From here to the bindings is what retrograde makes needless. The example keeps it to compare the two.

__global__ void bilateral_backward_kernel(float* d_weights, float* d_sharpness, const float* d_out, const float* out,
                                          const float* image, const float* weights, const float* sharpness,
                                          int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    float centre = image[y * width + x], total = 0, by_sharpness = 0;
    for (int pass = 0; pass < 2; ++pass)
        for (int tap = 0; tap < SIDE * SIDE; ++tap) {
            int row = y + tap / SIDE - RADIUS, column = x + tap % SIDE - RADIUS;
            if (row < 0 || column < 0 || row >= height || column >= width) continue;
            float value = image[row * width + column], square = (value - centre) * (value - centre);
            float likeness = expf(-*sharpness * square);
            if (pass == 0) {
                total += weights[tap] * likeness;
                continue;
            }
            float by_weight = d_out[y * width + x] * (value - out[y * width + x]) / total * likeness;
            atomicAdd(d_weights + tap, by_weight);
            by_sharpness -= by_weight * weights[tap] * square;
        }
    atomicAdd(d_sharpness, by_sharpness);
}

std::vector<torch::Tensor> bilateral_backward(torch::Tensor d_out, torch::Tensor out, torch::Tensor image,
                                              torch::Tensor weights, torch::Tensor sharpness) {
    d_out = d_out.contiguous(), image = image.contiguous(), weights = weights.contiguous();
    auto d_weights = torch::zeros_like(weights), d_sharpness = torch::zeros_like(sharpness);
    dim3 block(16, 16), grid((image.size(1) + 15) / 16, (image.size(0) + 15) / 16);
    bilateral_backward_kernel<<<grid, block>>>(d_weights.data_ptr<float>(), d_sharpness.data_ptr<float>(),
                                               d_out.data_ptr<float>(), out.data_ptr<float>(), image.data_ptr<float>(),
                                               weights.data_ptr<float>(), sharpness.data_ptr<float>(), image.size(0),
                                               image.size(1));
    return {d_weights, d_sharpness};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("forward", &bilateral);
    m.def("backward", &bilateral_backward);
}
