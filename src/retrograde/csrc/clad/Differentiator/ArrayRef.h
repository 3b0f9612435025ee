// A view of an array, which programs written for Clad pass as an adjoint.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace clad {

template <class Element>
class array_ref {
public:
    array_ref() = default;
    __host__ __device__ array_ref(Element* first, std::size_t count) : first(first), count(count) {}
    __host__ __device__ array_ref(Element* one) : first(one), count(1) {}

    __host__ __device__ std::size_t size() const { return count; }
    __host__ __device__ Element* ptr() const { return first; }
    __host__ __device__ Element* begin() const { return first; }
    __host__ __device__ Element* end() const { return first + count; }
    __host__ __device__ Element& operator[](std::ptrdiff_t at) const { return first[at]; }
    __host__ __device__ Element& operator*() const { return *first; }
    __host__ __device__ array_ref slice(std::size_t start, std::size_t length) const { return {first + start, length}; }

private:
    Element* first = nullptr;
    std::size_t count = 0;
};

}  // namespace clad
