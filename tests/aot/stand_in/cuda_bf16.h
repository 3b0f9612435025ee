// Enough of the type for programs whose numbers it holds exactly.
#pragma once

#include <string.h>

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float x) { memcpy(&bits, (char*)&x + 2, 2); }
    operator float() const {
        float x = 0;
        memcpy((char*)&x + 2, &bits, 2);
        return x;
    }
};
