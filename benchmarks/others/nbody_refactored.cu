// The nbody workload with other names, helpers, vectors and a while loop.

__device__ float3 body(const float* xyz, int index) {
  const float* p = xyz + 3 * index;
  return make_float3(p[0], p[1], p[2]);
}

__device__ void attract(float3& total, float3 from, float3 to, float weight, float epsilon) {
  float3 d = {to.x - from.x, to.y - from.y, to.z - from.z};
  float r = rsqrtf(epsilon + d.z * d.z + d.y * d.y + d.x * d.x);
  float strength = r * r * r * weight;
  total.z += strength * d.z;
  total.y += strength * d.y;
  total.x += strength * d.x;
}

__global__ void nbody(float* force, const float* xyz, const float* weights, float epsilon, int count) {
  int me = threadIdx.x + blockDim.x * blockIdx.x;
  if (me < count) {
    float3 here = body(xyz, me), total = {};
    int other = 0;
    while (other < count) {
      attract(total, here, body(xyz, other), weights[other], epsilon);
      other++;
    }
    force += 3 * me;
    force[2] = total.z, force[1] = total.y, force[0] = total.x;
  }
}
