// What the programs here share. Each prints its failures, and exits with their count.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <vector>

inline int failures = 0;

// An array on the GPU.
template <class T>
struct Device {
    T* data = nullptr;
    size_t count;

    Device(std::vector<T> values) : count(values.size()) {
        cudaMalloc(&data, count * sizeof(T));
        cudaMemcpy(data, values.data(), count * sizeof(T), cudaMemcpyHostToDevice);
    }
    Device(std::initializer_list<T> values) : Device(std::vector<T>(values)) {}
    Device(const Device&) = delete;
    ~Device() { cudaFree(data); }

    std::vector<T> values() const {
        std::vector<T> found(count);
        cudaDeviceSynchronize();
        cudaMemcpy(found.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost);
        return found;
    }
};

inline void expect(int line, std::vector<double> got, std::vector<double> wanted) {
    for (size_t at = 0; at < wanted.size(); ++at)
        if (!(std::fabs(got.at(at) - wanted[at]) <= 1e-5 * (1 + std::fabs(wanted[at]))))
            ++failures, printf("line %d: element %zu is %g, not %g\n", line, at, got[at], wanted[at]);
}

template <class T>
void expect(int line, const Device<T>& got, std::vector<double> wanted) {
    const std::vector<T> values = got.values();
    expect(line, std::vector<double>(values.begin(), values.end()), wanted);
}

template <class Call>
void expect_error(int line, const char* part, Call call) {
    try {
        call();
        ++failures, printf("line %d: no error\n", line);
    } catch (const std::runtime_error& error) {
        if (!strstr(error.what(), part)) ++failures, printf("line %d: %s\n", line, error.what());
    }
}

#define EXPECT(...) expect(__LINE__, __VA_ARGS__)
#define EXPECT_ERROR(part, ...) expect_error(__LINE__, part, [&] { __VA_ARGS__; })
