// Clad's interface for gradients, for programs that `retrograde nvcc` builds. It generates `find` after the program.
#pragma once

// Programs written for Clad rely on these.
#include <array>
#include <cassert>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <utility>

#include "../../export/run.cuh"

#define __CLAD__ 1

// These have done their work by the time that nvcc runs.
#define CLAD_NONDIFFERENTIABLE
#define CLAD_NONDIFFERENTIABLE_TYPE(...)

namespace rg::dispatch {

template <class...>
constexpr bool never = false;

// An adjoint as the caller gave it.
struct GivenAdjoint {
    void* pointer;
    int scalar;  // see `scalar_code`
};

// Tells the kinds of numbers apart. 0 for anything else.
template <class Pointee>
RG_ANYWHERE constexpr int scalar_code() {
    using Scalar = std::remove_all_extents_t<Pointee>;
    if constexpr (std::is_arithmetic_v<Scalar>) return int(sizeof(Scalar)) * (std::is_integral_v<Scalar> ? 1 : -1);
    else return 0;
}

template <class Pointee>
RG_ANYWHERE GivenAdjoint adjoint(Pointee* pointer) {
    return {pointer, scalar_code<Pointee>()};
}
RG_ANYWHERE GivenAdjoint adjoint(std::nullptr_t) { return {}; }

template <class Wanted>
RG_ANYWHERE Memory checked(const char* function, const char* name, GivenAdjoint given) {
    if (given.scalar && scalar_code<Wanted>() && given.scalar != scalar_code<Wanted>())
        fail(function, "the adjoint of '%s' must point to numbers of that parameter's type", name);
    return given.pointer;
}

// A program is a host function whose gradient's run is the function's own too.
enum FunctionKind { KERNEL, FUNCTION, PROGRAM };

struct Generated {
    const char *function, *adjoint_names, *code;
    int adjoints;
    FunctionKind kind;
    void (*run)(const Launch& launch, void** arguments, const GivenAdjoint* adjoints);
};

RG_ANYWHERE bool same(const char* a, const char* b) {
    while (*a && *a == *b) ++a, ++b;
    return *a == *b;
}

// A stream, however it is written. An integer must be 0.
struct Stream {
    cudaStream_t stream;

    Stream(cudaStream_t stream) : stream(stream) {}
    template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
    Stream(Integer zero) : stream(nullptr) {
        if (zero) throw Error("execute_kernel needs a stream after the bytes of shared memory");
    }
};

// Whether a call's arguments convert to these parameters, and then are all pointers.
template <class... Parameters>
struct Takes {
    template <class... Adjoints>
    static auto test(int, Parameters..., Adjoints... adjoints) -> decltype((adjoint(adjoints), ..., std::true_type()));
    static std::false_type test(...);

    template <class... Given>
    static constexpr bool from = decltype(test(0, std::declval<Given>()...))::value;
};

namespace {

// `index` stands in for `names` if that is null.
__host__ __device__ inline Generated find(const void* function, const char* names, int index);

}  // namespace
}  // namespace rg::dispatch

namespace clad {

template <class Type>
class Tag {};

template <class Value, class Tangent>
struct ValueAndPushforward {
    Value value;
    Tangent pushforward;
};

// These choose among Clad's analyses, and change no gradient.
enum opts : unsigned { enable_tbr, disable_tbr, enable_va, disable_va, enable_ua, disable_ua };

template <class Result, class... Parameters>
class Gradient {
public:
    RG_ANYWHERE Gradient(Result (*function)(Parameters...), rg::dispatch::Generated entry)
        : function(function), entry(entry) {}

    template <class... Given>
    void execute_kernel(dim3 grid, dim3 block, Given&&... given) const {
        using rg::dispatch::Stream, rg::dispatch::Takes;
        if constexpr (Takes<Parameters...>::template from<Given...>) {
            launch(grid, block, 0, 0, std::forward<Given>(given)...);
        } else if constexpr (Takes<size_t, Stream, Parameters...>::template from<Given...>) {
            launch(grid, block, std::forward<Given>(given)...);
        } else if constexpr (Takes<Stream, Parameters...>::template from<Given...>) {
            static_assert(rg::dispatch::never<Given...>, "execute_kernel takes shared_mem and stream both, or neither");
        } else {
            static_assert(rg::dispatch::never<Given...>,
                          "execute_kernel takes the kernel's arguments, and then a pointer for each adjoint");
        }
    }

    template <class... Adjoints>
    RG_ANYWHERE void execute(Parameters... arguments, Adjoints... adjoints) const {
        if (entry.kind == rg::dispatch::KERNEL)
            return refuse("is a kernel, so its gradient takes execute_kernel, not execute");
        run_backward({{1, 1, 1}, {1, 1, 1}, 0, nullptr}, arguments..., adjoints...);
        if (entry.kind == rg::dispatch::FUNCTION) function(arguments...);
    }

    template <class... Adjoints>
    RG_ANYWHERE void operator()(Parameters... arguments, Adjoints... adjoints) const {
        execute(arguments..., adjoints...);
    }

    RG_ANYWHERE const char* getCode() const { return entry.code; }
    RG_ANYWHERE void dump() const { printf("%s\n", entry.code); }

private:
    // As under Clad, the program goes on.
    RG_ANYWHERE void refuse(const char* reason) const { printf("%s %s\n", entry.function, reason); }

    // It runs before the function itself, as it needs the arguments as they were.
    template <class... Adjoints>
    RG_ANYWHERE void run_backward(const rg::Launch& shape, Parameters&... arguments, Adjoints... adjoints) const {
        if (int(sizeof...(Adjoints)) != entry.adjoints)
            rg::fail(entry.function, "it takes %d adjoints (%s), got %d", entry.adjoints, entry.adjoint_names,
                     int(sizeof...(Adjoints)));
        // A reference arrives as a pointer does.
        void* referred[] = {(void*)&arguments..., nullptr};
        void* addresses[sizeof...(Parameters) + 1];
        const bool is_reference[] = {std::is_reference_v<Parameters>..., false};
        for (size_t at = 0; at <= sizeof...(Parameters); ++at)
            addresses[at] = is_reference[at] ? &referred[at] : referred[at];
        const rg::dispatch::GivenAdjoint given[] = {rg::dispatch::adjoint(adjoints)..., {}};
        entry.run(shape, addresses, given);
    }

    template <class... Adjoints>
    void launch(dim3 grid, dim3 block, size_t shared_mem, rg::dispatch::Stream stream, Parameters... arguments,
                Adjoints... adjoints) const {
        if (entry.kind != rg::dispatch::KERNEL)
            return refuse("is not a kernel, so its gradient takes execute, not execute_kernel");
        run_backward({grid, block, shared_mem, stream.stream}, arguments..., adjoints...);
        if constexpr (std::is_void_v<Result> && !(std::is_reference_v<Parameters> || ...)) {
            void* addresses[] = {(void*)&arguments..., nullptr};
            if (grid.x && grid.y && grid.z)
                rg::check(entry.function, cudaLaunchKernel(function, grid, block, addresses, shared_mem, stream.stream),
                          "to launch it");
        }
    }

    Result (*function)(Parameters...);
    rg::dispatch::Generated entry;
};

namespace {

template <unsigned... options, class Result, class... Parameters, class Names = const char*>
RG_ANYWHERE Gradient<Result, Parameters...> gradient(Result (*function)(Parameters...), Names names = "") {
#ifndef RETROGRADE_GENERATES_GRADIENTS
    static_assert(rg::dispatch::never<Names>, "a file that calls clad::gradient must be built with `retrograde nvcc`");
#endif
    rg::dispatch::Generated entry;
    if constexpr (std::is_integral_v<Names>) entry = rg::dispatch::find((const void*)function, nullptr, names);
    else entry = rg::dispatch::find((const void*)function, names, -1);
    if (!entry.run)
        rg::fail("a function",
                 "it was not generated: write the function and the names out in the call of clad::gradient");
    return {function, entry};
}

}  // namespace

#define RG_ONLY_GRADIENTS(name) \
    template <unsigned... options, class... Given> \
    Gradient<void> name(Given...) { \
        static_assert(rg::dispatch::never<Given...>, "retrograde has clad::gradient, but not clad::" #name); \
        return {nullptr, {}}; \
    }
RG_ONLY_GRADIENTS(differentiate)
RG_ONLY_GRADIENTS(hessian)
RG_ONLY_GRADIENTS(jacobian)
RG_ONLY_GRADIENTS(estimate_error)
#undef RG_ONLY_GRADIENTS

}  // namespace clad

namespace retrograde {
using clad::ValueAndPushforward;
}
