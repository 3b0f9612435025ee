// retrograde has the built-in derivatives within itself. Programs count on this header for the algorithms too.
#include "Differentiator.h"

#if __has_include(<thrust/version.h>)
#include <thrust/adjacent_difference.h>
#include <thrust/count.h>
#include <thrust/device_vector.h>
#include <thrust/inner_product.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/transform_reduce.h>
#endif
