// A depthwise 3 x 3 convolution with zero padding. blockIdx.z is the image and the channel.

__global__ void depthwise(float* out, const float* in, const float* filters, int channels, int height, int width) {
  int x = blockIdx.x * blockDim.x + threadIdx.x;
  int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const float* plane = in + (size_t)blockIdx.z * height * width;
  const float* filter = filters + blockIdx.z % channels * 9;
  float sum = 0.0f;
  for (int i = 0; i < 3; ++i)
    for (int j = 0; j < 3; ++j) {
      int row = y + i - 1, column = x + j - 1;
      if (row >= 0 && row < height && column >= 0 && column < width)
        sum += plane[row * width + column] * filter[3 * i + j];
    }
  out[((size_t)blockIdx.z * height + y) * width + x] = sum;
}
