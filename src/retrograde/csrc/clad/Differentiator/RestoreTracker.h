// Clad's helpers for hand-written derivatives. Generated code needs neither.
#pragma once

#include <stdlib.h>

#include <iterator>

#include "../../export/arrays.cuh"

namespace rg::dispatch {

template <class Given, class = void>
constexpr bool is_range = false;
template <class Given>
constexpr bool is_range<Given, std::void_t<decltype(std::begin(std::declval<Given&>()))>> = true;

}  // namespace rg::dispatch

namespace clad {

#pragma nv_exec_check_disable
template <class Object>
RG_ANYWHERE void zero_init(Object& object) {
    if constexpr (std::is_trivially_destructible_v<Object> && !(rg::dispatch::is_range<Object> && std::is_class_v<Object>)) {
        memset((void*)&object, 0, sizeof object);
    } else {
        static_assert(rg::dispatch::is_range<Object>, "clad::zero_init needs a range, or a trivially destructible type");
        for (auto&& element : object) {
            if constexpr (std::is_lvalue_reference_v<decltype(element)>) zero_init(element);
            else element = 0;
        }
    }
}

template <class Object>
RG_ANYWHERE void zero_init(Object* first, size_t count) {
    for (size_t at = 0; at < count; ++at) zero_init(first[at]);
}

// `restore` gives each object the value that it had when it was first stored.
class restore_tracker {
public:
    restore_tracker() = default;
    restore_tracker(const restore_tracker&) = delete;
    RG_ANYWHERE ~restore_tracker() { unwind(false); }

    template <class Object>
    RG_ANYWHERE void store(const Object& object) {
        Saved* const saved = (Saved*)malloc(sizeof(Saved) + sizeof object);
        if (!saved) rg::fail("a function", "there is no room on the heap for restore_tracker");
        *saved = {latest, (void*)&object, sizeof object};
        memcpy(saved + 1, (const void*)&object, sizeof object);
        latest = saved;
    }

    RG_ANYWHERE void restore() { unwind(true); }

private:
    struct Saved {
        Saved* earlier;
        void* address;
        size_t size;
    };

    RG_ANYWHERE void unwind(bool restores) {
        while (Saved* const saved = latest) {
            if (restores) memcpy(saved->address, saved + 1, saved->size);
            latest = saved->earlier;
            free(saved);
        }
    }

    Saved* latest = nullptr;
};

}  // namespace clad
