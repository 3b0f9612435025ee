// A parameter that takes a std::vector, or Thrust's device_vector or host_vector.
#pragma once

#include <utility>

#include "arrays.cuh"

namespace rg {

template <class Element>
Element* raw(Element* pointer) {
    return pointer;
}
template <class Fancy>
auto raw(Fancy pointer) -> decltype(pointer.get()) {
    return pointer.get();
}

template <class Given, class = void>
constexpr bool is_vector = false;
template <class Given>
constexpr bool is_vector<Given, std::void_t<typename Given::allocator_type, decltype(std::declval<Given&>().reserve(0)),
                                            decltype(std::declval<Given&>().data())>> = true;

template <class Given>
using Items = std::remove_pointer_t<decltype(raw(std::declval<Given&>().data()))>;

template <class Element>
struct Vector {
    Memory memory;
    long size = 0;

    Vector() = default;
    template <class Given, class = std::enable_if_t<points_to<Items<Given>, Element>()>>
    Vector(Given&& given) : size(given.size()) {
        memory = {size ? raw(given.data()) : nullptr, size * (long long)sizeof(Items<Given>)};
    }
    // An adjoint is passed by its address.
    template <class Given, class = std::enable_if_t<points_to<Items<Given>, Element>()>>
    Vector(Given* given) : Vector(given ? Vector(*given) : Vector()) {}
};

}  // namespace rg
