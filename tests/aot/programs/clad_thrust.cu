// Thrust's containers as parameters, against closed forms.
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include "checks.h"
#include "clad/Differentiator/Differentiator.h"
#include "clad/Differentiator/ThrustDerivatives.h"

double weighted(const thrust::device_vector<double>& x, thrust::device_vector<double>& sums,
                thrust::host_vector<double> k) {
    thrust::inclusive_scan(x.begin(), x.end(), sums.begin());
    return k[0] * thrust::inner_product(x.begin(), x.end(), sums.begin(), 0.0);
}

// The keys have adjoints too, and the host reads how many runs they make.
void run_sums(const thrust::device_vector<int>& keys, const thrust::device_vector<double>& x,
              thrust::device_vector<int>& heads, thrust::device_vector<double>& sums) {
    thrust::reduce_by_key(keys.begin(), keys.end(), x.begin(), heads.begin(), sums.begin());
}

std::vector<double> values(const thrust::host_vector<double>& given) { return {given.begin(), given.end()}; }

int main() {
    thrust::device_vector<double> x = std::vector<double>{1, 2, 3}, sums(3), d_x(3), d_sums(3);
    thrust::host_vector<double> k(1, 2.0), d_k(1);
    clad::gradient(weighted).execute(x, sums, k, &d_x, &d_sums, &d_k);
    EXPECT(values(sums), {1, 3, 6}), EXPECT(values(d_x), {14, 16, 18}), EXPECT(values(d_k), {25});

    thrust::device_vector<int> keys = std::vector<int>{4, 4, 7}, heads(3), d_keys(3), d_heads(3);
    d_x = std::vector<double>(3), d_sums = std::vector<double>{2, 5, 0};
    clad::gradient(run_sums).execute(keys, x, heads, sums, &d_keys, &d_x, &d_heads, &d_sums);
    EXPECT(values(d_x), {2, 2, 5});
    return failures;
}
