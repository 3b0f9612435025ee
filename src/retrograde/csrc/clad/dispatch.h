// From a call of Clad's interface to the code that `retrograde nvcc` has generated for it, after the program.
#pragma once

#include "../export/run.cuh"
#include "../export/vectors.cuh"
#include "Differentiator/Matrix.h"

namespace rg::dispatch {

template <class...>
constexpr bool never = false;

// An adjoint or a tangent as the caller gave it.
struct GivenAdjoint {
    void* pointer;
    int scalar;  // see `scalar_code`
    enum Form { POINTER, NUMBER, VECTOR, MATRIX } form = POINTER;
    long long bytes = -1, rows = 0;
};

// Tells the kinds of numbers apart. 0 for anything else.
template <class Pointee>
RG_ANYWHERE constexpr int scalar_code() {
    using Scalar = std::remove_all_extents_t<Pointee>;
    if constexpr (std::is_arithmetic_v<Scalar>) return int(sizeof(Scalar)) * (std::is_integral_v<Scalar> ? 1 : -1);
    else return 0;
}

#pragma nv_exec_check_disable
template <class Pointee>
RG_ANYWHERE GivenAdjoint adjoint(Pointee* pointer) {
    if constexpr (is_vector<Pointee>) {
        const Memory memory = Vector<void>(pointer).memory;
        return {memory.data, scalar_code<Items<Pointee>>(), GivenAdjoint::VECTOR, memory.end};
    } else {
        return {(void*)pointer, scalar_code<Pointee>()};
    }
}
template <class Element>
RG_ANYWHERE GivenAdjoint adjoint(clad::array_ref<Element> view) {
    return adjoint(view.ptr());
}
template <class Element>
GivenAdjoint adjoint(clad::matrix<Element>* matrix) {
    const long long rows = matrix->rows(), bytes = rows * matrix->cols() * sizeof(Element);
    return {(*matrix)[0].ptr(), scalar_code<Element>(), GivenAdjoint::MATRIX, bytes, rows};
}
RG_ANYWHERE GivenAdjoint adjoint(std::nullptr_t) { return {}; }

// A number's tangent is a number, and a struct's is a struct.
template <class Given>
GivenAdjoint tangent(Given& given) {
    if constexpr (std::is_pointer_v<Given> || std::is_null_pointer_v<Given>) return adjoint(given);
    else return {(void*)&given, scalar_code<Given>(), GivenAdjoint::NUMBER};
}

template <class Wanted>
RG_ANYWHERE Memory checked(const char* function, const char* name, GivenAdjoint given,
                           GivenAdjoint::Form form = GivenAdjoint::POINTER) {
    if (given.form != form)
        fail(function, "the derivative of '%s' must be %s", name,
             form == GivenAdjoint::VECTOR   ? "the address of a vector"
             : form == GivenAdjoint::MATRIX ? "the address of a clad::matrix"
             : form == GivenAdjoint::NUMBER ? "a value of that parameter's type"
                                            : "a pointer to that parameter's elements");
    if (given.scalar && scalar_code<Wanted>() && given.scalar != scalar_code<Wanted>())
        fail(function, "the adjoint of '%s' must point to numbers of that parameter's type", name);
    return given.bytes < 0 ? Memory(given.pointer) : Memory(given.pointer, given.bytes);
}

// The tangent of a float or a double, which may have been written as `1` or `1.0`.
inline double number(const char* function, const char* name, GivenAdjoint given) {
    const void* const value = checked<void>(function, name, given, GivenAdjoint::NUMBER);
    if (given.scalar == scalar_code<int>()) return field<int>(value, 0);
    if (given.scalar == scalar_code<float>()) return field<float>(value, 0);
    return field<double>(checked<double>(function, name, given, GivenAdjoint::NUMBER), 0);
}

enum Mode { GRADIENT, DIFFERENTIATE, HESSIAN, JACOBIAN };

// The run of a KERNEL's or a FUNCTION's code leaves the arguments as they were. The others are the subject's run too.
enum FunctionKind { KERNEL, FUNCTION, PROGRAM, WHOLE_KERNEL };

using Unpack = void(const Launch& launch, void** arguments, const GivenAdjoint* adjoints);

struct Generated {
    const char *function, *adjoint_names, *code;
    int adjoints;
    FunctionKind kind;
    Unpack* run;
};

// A function is known by its address. An object's type may have no name, so it is known by where it is passed.
struct Asked {
    Mode mode;
    const void* function;
    const char* names;
    int index;  // stands in for `names` if that is null
    const char* file = "";
    int line = 0, size = 0;
};

RG_ANYWHERE bool same(const char* a, const char* b) {
    while (*a && *a == *b) ++a, ++b;
    return *a == *b;
}

inline bool ends_with(const char* text, const char* end) {
    return strlen(text) >= strlen(end) && same(text + strlen(text) - strlen(end), end);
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

// What generated code reads of an argument: a reference arrives as a pointer does, and a vector as a `Vector`.
struct Passed {
    void *value = nullptr, *referred = nullptr;
    Vector<const void> vector;

#pragma nv_exec_check_disable
    template <class Parameter, class Given>
    RG_ANYWHERE void* take(Given& given) {
        if constexpr (is_vector<std::remove_cv_t<Given>>) return &(vector = Vector<const void>(given));
        else if constexpr (std::is_reference_v<Parameter>) return &(referred = (void*)&given);
        else return (void*)&given;
    }
};

namespace {

__host__ __device__ inline Generated find(Asked asked);

}  // namespace

// A function, or an object that is called as one, with its generated code.
template <class Result, class... Parameters>
class Subject {
public:
    using Function = Result (*)(Parameters...);

    RG_ANYWHERE Subject(Function function, Generated entry) : function(function), entry(entry) {}

    template <class Object>
    Subject(Object& object, Generated entry) : entry(entry), object((void*)&object) {
        method = [](void* object, Parameters&... arguments) { (*(Object*)object)(static_cast<Parameters>(arguments)...); };
    }

    RG_ANYWHERE const char* getCode() const { return entry.code; }
    RG_ANYWHERE void dump() const { printf("%s\n", entry.code); }

protected:
    // As under Clad, the program goes on.
    RG_ANYWHERE bool suits(bool is_launch) const {
        if (is_launch == (entry.kind == KERNEL || entry.kind == WHOLE_KERNEL)) return true;
        printf("%s %s\n", entry.function,
               is_launch ? "is not a kernel, so its gradient takes execute, not execute_kernel"
                         : "is a kernel, so its gradient takes execute_kernel, not execute");
        return false;
    }

    // Generated code runs before the subject itself, as it needs the arguments as they were.
#pragma nv_exec_check_disable
    template <int count>
    RG_ANYWHERE void run(const Launch& shape, const GivenAdjoint (&given)[count], Parameters&... arguments) const {
        if (count - 1 != entry.adjoints)
            fail(entry.function, "it takes %d adjoints (%s), got %d", entry.adjoints, entry.adjoint_names, count - 1);
        Passed passed[sizeof...(Parameters) + 1], *next = passed;
        void* addresses[] = {object, next++->template take<Parameters>(arguments)..., next};
        entry.run(shape, addresses + !object, given);
        if (entry.kind == FUNCTION) object ? method(object, arguments...) : (void)function(static_cast<Parameters>(arguments)...);
        if (entry.kind == KERNEL) launch(shape, addresses + 1);
    }

    static RG_ANYWHERE Launch one_thread() { return {{1, 1, 1}, {1, 1, 1}, 0, nullptr}; }

private:
    RG_ANYWHERE void launch(const Launch& shape, void** addresses) const {
#ifndef __CUDA_ARCH__
        if constexpr (std::is_void_v<Result> && !((std::is_reference_v<Parameters> || is_vector<Parameters>) || ...)) {
            if (!shape.grid.x || !shape.grid.y || !shape.grid.z) return;
            check(entry.function,
                  cudaLaunchKernel(function, shape.grid, shape.block, addresses, shape.shared_mem, shape.stream),
                  "to launch it");
        }
#endif
    }

    Function function = nullptr;
    Generated entry;
    void* object = nullptr;
    void (*method)(void*, Parameters&...) = nullptr;
};

template <template <class...> class Derived, class Result, class Object, class... Parameters>
Derived<Result, Parameters...> derived_from(Result (Object::*)(Parameters...));
template <template <class...> class Derived, class Result, class Object, class... Parameters>
Derived<Result, Parameters...> derived_from(Result (Object::*)(Parameters...) const);

template <class Object>
Object& object_of(Object& object) {
    return object;
}
template <class Object>
Object& object_of(Object* object) {
    return *object;
}

namespace {

template <class Names>
RG_ANYWHERE Generated generated(Asked asked, Names names) {
#ifndef RETROGRADE_GENERATES_GRADIENTS
    static_assert(never<Names>, "a file that calls clad::gradient must be built with `retrograde nvcc`");
#endif
    if constexpr (std::is_integral_v<Names>) asked.index = names;
    else asked.names = names;
    const Generated entry = find(asked);
    if (!entry.run)
        fail("a function", "it was not generated: write the function and the names out in the call of clad::gradient");
    return entry;
}

}  // namespace
}  // namespace rg::dispatch
