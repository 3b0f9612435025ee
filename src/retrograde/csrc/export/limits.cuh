// Whether a variant of a gradient fits the present GPU.
#pragma once

#include "run.cuh"

namespace rg {

template <class Kernel>
bool has_room(const char* function, Kernel* kernel, long long dynamic_shared) {
    cudaFuncAttributes known;
    check(function, cudaFuncGetAttributes(&known, kernel), "to describe a kernel");
    return dynamic_shared + (long long)known.sharedSizeBytes <=
           attribute(function, cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

}  // namespace rg
