// A Jacobian or a Hessian, row by row, each from one run of a gradient.
#pragma once

#include <initializer_list>
#include <vector>

#include "dispatch.h"

namespace rg::dispatch {

// A parameter that is a float or a double, or points to some.
struct Variable {
    const char* name;
    int position, scalar;
    long long length;  // in a Jacobian, that of an array is its matrix's height
    bool is_array, is_written, is_input;
};

inline double load(const void* numbers, int scalar, long long at) {
    return scalar == scalar_code<float>() ? ((const float*)numbers)[at] : ((const double*)numbers)[at];
}

inline void store(void* numbers, int scalar, long long at, double value) {
    if (scalar == scalar_code<float>()) ((float*)numbers)[at] = value;
    else ((double*)numbers)[at] = value;
}

// A number for each element of each variable.
class Row {
public:
    explicit Row(const std::vector<Variable>& variables) : variables(variables) {
        for (const Variable& one : variables) {
            storage.emplace_back(one.length + 1);
            given.push_back({storage.back().data(), one.scalar, GivenAdjoint::POINTER, one.length * -one.scalar});
            inputs += one.is_input ? one.length : 0;
        }
    }

    void clear() {
        for (auto& numbers : storage) numbers.assign(numbers.size(), 0);
    }

    void seed(size_t variable, long long at) { clear(), store(given[variable].pointer, given[variable].scalar, at, 1); }

    template <class Take>
    void for_inputs(Take take) const {
        long long column = 0;
        for (size_t at = 0; at < variables.size(); ++at)
            for (long long index = 0; variables[at].is_input && index < variables[at].length; ++index)
                take(column++, load(given[at].pointer, given[at].scalar, index));
    }

    std::vector<GivenAdjoint> given;
    long long inputs = 0;

private:
    const std::vector<Variable>& variables;
    std::vector<std::vector<double>> storage;
};

// A program's gradient runs the program, so each row must start from what its arrays first held.
class Originals {
public:
    Originals(const std::vector<Variable>& variables, void** arguments, bool is_program) {
        for (const Variable& one : variables) {
            if (!is_program || !one.is_written) continue;
            char* const array = field<char*>(arguments[one.position], 0);
            saved.push_back({array, {array, array + one.length * -one.scalar}});
        }
    }

    void restore() const {
        for (const auto& [array, bytes] : saved) memcpy(array, bytes.data(), bytes.size());
    }

private:
    std::vector<std::pair<char*, std::vector<char>>> saved;
};

// `gradient` takes an adjoint for each variable. There is a matrix for each that is an array.
inline void jacobian(const char* function, Unpack* gradient, bool is_program, std::vector<Variable> variables,
                     const Launch& launch, void** arguments, const GivenAdjoint* matrices) {
    const GivenAdjoint* matrix = matrices;
    for (Variable& one : variables)
        if (one.is_array) checked<void>(function, one.name, *matrix, GivenAdjoint::MATRIX), one.length = matrix++->rows;
    Row row(variables);
    for (const GivenAdjoint* one = matrices; one < matrix; ++one)
        if (one->scalar >= 0 || one->bytes < one->rows * row.inputs * -one->scalar)
            fail(function, "each matrix needs %lld columns of floats or doubles", row.inputs);
    const Originals originals(variables, arguments, is_program);
    for (size_t at = 0; at < variables.size(); ++at) {
        if (!variables[at].is_array) continue;
        const GivenAdjoint& own = *matrices++;
        for (long long index = 0; index < own.rows; ++index) {
            originals.restore(), row.seed(at, index);
            gradient(launch, arguments, row.given.data());
            const long long first = index * (own.bytes / own.rows / -own.scalar);
            row.for_inputs([&](long long column, double slope) { store(own.pointer, own.scalar, first + column, slope); });
        }
    }
}

// `gradient` is that of the function's tangent: after `count` arguments, it takes a tangent for each variable.
inline void hessian(const char* function, Unpack* gradient, bool is_program, const std::vector<Variable>& variables,
                    const Launch& launch, void** given, int count, GivenAdjoint matrix) {
    if (matrix.form != GivenAdjoint::POINTER || !matrix.pointer || matrix.scalar >= 0)
        fail(function, "the Hessian must be a pointer to floats or doubles");
    Row direction(variables), row(variables);
    std::vector<void*> arguments(given, given + count);
    for (size_t at = 0; at < variables.size(); ++at)
        arguments.push_back(variables[at].is_array ? &direction.given[at].pointer : direction.given[at].pointer);
    const Originals originals(variables, given, is_program);
    long long first = 0;
    for (size_t at = 0; at < variables.size(); ++at)
        for (long long index = 0; index < variables[at].length; ++index, first += row.inputs) {
            originals.restore(), direction.seed(at, index), row.clear();
            gradient(launch, arguments.data(), row.given.data());
            row.for_inputs([&](long long column, double slope) {
                store(matrix.pointer, matrix.scalar, first + column, load(matrix.pointer, matrix.scalar, first + column) + slope);
            });
        }
}

}  // namespace rg::dispatch
