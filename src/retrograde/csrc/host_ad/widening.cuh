// Moves an adjoint between a 16-bit float and the float in which it is summed.
#pragma once

#include "../retrograde.cuh"

namespace rg::host_ad {

// Rounding writes only what has changed, so the bytes of other types come through a round trip as they were.
template <class Narrow>
__host__ __device__ void widen_or_round(float* wide, Narrow* narrow, bool widens) {
    const float before = float(*narrow);
    if (widens)
        *wide = before;
    else if (*wide != before && (*wide == *wide || before == before))
        *narrow = Narrow(*wide);
}

}  // namespace rg::host_ad
