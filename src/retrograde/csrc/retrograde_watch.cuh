// Finds where a gradient's NaNs and infinities start. dispatch/non_finite.py asks the questions.
#pragma once

namespace rg {

// A fault's key is its kind, block, thread and site, so that keys are in the order in which faults are blamed.
enum Fault { TERM_FROM_FINITE, TERM_FROM_NON_FINITE, RESULT_FROM_FINITE, RESULT_FROM_INFINITE };

struct Watch {
    unsigned long long kept;   // a bad term is replaced by zero unless its key is below this
    unsigned long long from;   // the first fault with this key leaves its `values`
    unsigned long long least;  // of the keys that are at least `from`
    unsigned long long filled;
    double values[7];
};

// The operation `r = f(x, y, z, w)` turned the adjoint `d` into `term`. Says whether to drop that term.
__device__ inline bool drops(unsigned long long address, unsigned block, unsigned thread, int site, bool alive,
                             double d, double term, double r, double x, double y, double z, double w) {
    if (isfinite(term) && isfinite(r)) return false;
    Watch* const watch = (Watch*)address;
    const auto note = [&](Fault kind) {
        const auto key = (unsigned long long)kind << 62 | (unsigned long long)block << 30 | thread << 20 | site;
        if (key >= watch->from) atomicMin(&watch->least, key);
        if (key == watch->from && !watch->filled) {
            const double values[] = {d, term, r, x, y, z, w};
            for (int i = 0; i < 7; ++i) watch->values[i] = values[i];
            watch->filled = 1;
        }
        return key;
    };
    const bool from_finite = isfinite(x) && isfinite(y) && isfinite(z) && isfinite(w);
    if (from_finite && !isfinite(r)) note(RESULT_FROM_FINITE);
    else if (isnan(r) && !(isnan(x) || isnan(y) || isnan(z) || isnan(w))) note(RESULT_FROM_INFINITE);
    if (!alive || !isfinite(d) || isfinite(term)) return false;
    return note(from_finite ? TERM_FROM_FINITE : TERM_FROM_NON_FINITE) >= watch->kept;
}

}  // namespace rg
