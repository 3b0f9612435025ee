// Clad's interface, for programs that `retrograde nvcc` builds.
#pragma once

// Programs written for Clad rely on these.
#include <array>
#include <cassert>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <limits>
#include <tuple>
#include <utility>

#include "../matrices.h"
#include "RestoreTracker.h"

#define __CLAD__ 1
#define CUDA_HOST_DEVICE __host__ __device__

// These have done their work by the time that nvcc runs.
#define CLAD_NONDIFFERENTIABLE
#define CLAD_NONDIFFERENTIABLE_TYPE(...)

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

// A gradient, a Jacobian or a Hessian: each takes the arguments, and then pointers to what it fills.
template <class Result, class... Parameters>
class Gradient : public rg::dispatch::Subject<Result, Parameters...> {
public:
    using rg::dispatch::Subject<Result, Parameters...>::Subject;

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

#pragma nv_exec_check_disable
    template <class... Adjoints>
    RG_ANYWHERE void execute(Parameters... arguments, Adjoints... adjoints) const {
        const rg::dispatch::GivenAdjoint given[] = {rg::dispatch::adjoint(adjoints)..., {}};
        if (this->suits(false)) this->run(this->one_thread(), given, arguments...);
    }

#pragma nv_exec_check_disable
    template <class... Adjoints>
    RG_ANYWHERE void operator()(Parameters... arguments, Adjoints... adjoints) const {
        execute(arguments..., adjoints...);
    }

private:
    template <class... Adjoints>
    void launch(dim3 grid, dim3 block, size_t shared_mem, rg::dispatch::Stream stream, Parameters... arguments,
                Adjoints... adjoints) const {
        const rg::dispatch::GivenAdjoint given[] = {rg::dispatch::adjoint(adjoints)..., {}};
        if (this->suits(true)) this->run({grid, block, shared_mem, stream.stream}, given, arguments...);
    }
};

template <class Result, class... Parameters>
class Derivative : public rg::dispatch::Subject<Result, Parameters...> {
public:
    using rg::dispatch::Subject<Result, Parameters...>::Subject;

    // Runs the kernel, and writes the tangents of its named outputs too.
    template <class First, class Second, class... Rest>
    void execute_kernel(dim3 grid, dim3 block, First first, Second second, Rest... rest) const {
        if constexpr (std::is_same_v<Second, cudaStream_t>) launch({grid, block, size_t(first), second}, rest...);
        else launch({grid, block, 0, nullptr}, first, second, rest...);
    }

    // Runs the function, and gives its result's derivative.
#pragma nv_exec_check_disable
    RG_ANYWHERE Result execute(Parameters... arguments) const {
        std::conditional_t<std::is_void_v<Result>, char, Result> slope = {};
        const rg::dispatch::GivenAdjoint given[] = {rg::dispatch::adjoint(&slope), {}};
        if (this->suits(false)) this->run(this->one_thread(), given, arguments...);
        return Result(slope);
    }

#pragma nv_exec_check_disable
    RG_ANYWHERE Result operator()(Parameters... arguments) const { return execute(arguments...); }

private:
    template <class... Tangents>
    void launch(const rg::Launch& shape, Parameters... arguments, Tangents... tangents) const {
        const rg::dispatch::GivenAdjoint given[] = {rg::dispatch::tangent(tangents)..., {}};
        if (this->suits(true)) this->run(shape, given, arguments...);
    }
};

// Each takes a function, a lambda, a functor or a functor's address. It keeps no copy of an object.
#define RG_DERIVES(name, MODE, Derived) \
    template <unsigned... options, class Result, class... Parameters, class Names = const char*> \
    RG_ANYWHERE Derived<Result, Parameters...> name(Result (*function)(Parameters...), Names names = "") { \
        return {function, rg::dispatch::generated({rg::dispatch::MODE, (const void*)function, nullptr, -1}, names)}; \
    } \
    template <unsigned... options, class Given, class Names = const char*, \
              class Object = std::remove_pointer_t<std::remove_reference_t<Given>>, \
              class Made = decltype(rg::dispatch::derived_from<Derived>(&Object::operator()))> \
    Made name(Given&& given, Names names = "", const char* file = __builtin_FILE(), int line = __builtin_LINE()) { \
        static_assert(!std::is_class_v<Given> || std::is_empty_v<Given>, "clad::" #name " cannot keep a temporary"); \
        const rg::dispatch::Asked asked = {rg::dispatch::MODE, nullptr, nullptr, -1, file, line, sizeof(Object)}; \
        return {rg::dispatch::object_of(given), rg::dispatch::generated(asked, names)}; \
    }

namespace {

RG_DERIVES(gradient, GRADIENT, Gradient)
RG_DERIVES(differentiate, DIFFERENTIATE, Derivative)
RG_DERIVES(hessian, HESSIAN, Gradient)
RG_DERIVES(jacobian, JACOBIAN, Gradient)

}  // namespace

#undef RG_DERIVES

template <unsigned... options, class... Given>
Gradient<void> estimate_error(Given...) {
    static_assert(rg::dispatch::never<Given...>, "retrograde has no clad::estimate_error");
    return {nullptr, {}};
}

}  // namespace clad

namespace retrograde {
using clad::ValueAndPushforward;
}
