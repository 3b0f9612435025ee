// These run on the host.
#include <cassert>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <sys/types.h>
// Probes
INT32_C(1)
UINT32_C(1)
INT64_C(1)
UINT64_C(1)
// @T: size_t, ptrdiff_t, nullptr_t, int8_t, uint8_t, int64_t, uint64_t, intptr_t
type std::@T()
// @limit: FLT_MAX, FLT_MIN, FLT_EPSILON, DBL_MAX, DBL_MIN, DBL_EPSILON, INT_MAX, INT_MIN, UINT_MAX, LONG_MAX, LLONG_MAX, CHAR_MIN, CHAR_BIT
@limit
{ srand(u); rand(); return rand(); }
{ int calls = 0; assert(++calls); return calls; }
{ int x[] = {1, 2, 3}; memmove(x + 1, x, 8); return make_int3(x[0], x[1], x[2]); }
{ int x; memset(&x, 1 + i, 4); return x; }
{ int* x = (int*)realloc(nullptr, 4); *x = i; x = (int*)realloc(x, 64); x[9] = 1; int last = *x; free(x); return last; }
{ int* x = (int*)calloc(2, 4), last = x[1]; free(x); return last; }
type printf("")
type fprintf(stdout, "")
type fflush(stderr)
type fputs("", stdout)
// A stream is only a name, so these are probed only by their use above.
// Not compared: FILE stdout stderr fflush fprintf fputs
