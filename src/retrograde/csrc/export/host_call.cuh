// One call of a host function's gradient: the run of host_ad/run.h, served by CUDA's runtime and by exported kernels.
#pragma once

#include "../host_ad/run.h"
#include "run.cuh"

namespace rg::host_call {

namespace host = host_ad;
using host::Size;

// One of the kernels that the function launches.
struct Kernel {
    void (*launch)(const host::Launch&);
    void (*pull_back)(const host::Launch&);  // null if it has no gradient
    const char* needs;    // of each argument: '-' nothing, 'r' its contents, 'n' an adjoint, 'b' both
    const char* refusal;  // why it has no gradient
};

// What an array holds.
struct Contents {
    host::Floats types;
    bool has_integers;
};

struct Site {
    const char *place, *cause, *advice;
};

inline Launch shape_of(const host::Launch& launch) {
    const host::Shape& shape = launch.shape;
    return {{shape.grid[0], shape.grid[1], shape.grid[2]},
            {shape.block[0], shape.block[1], shape.block[2]},
            size_t(shape.shared),
            nullptr};
}

inline Memory array_of(const host::Argument& argument) {
    Memory memory((void*)argument.value, argument.size);
    memory.first = -argument.reaches_back;
    return memory;
}

template <class Number, class Sum = Number>
__global__ void add_adjoints(Size count, void* to, const void* from) {
    const Size at = Size(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at < count) ((Number*)to)[at] = Number(Sum(((Number*)to)[at]) + Sum(((const Number*)from)[at]));
}

template <class Narrow>
__global__ void convert_adjoints(Size count, void* floats, void* narrow, bool widens) {
    const Size at = Size(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at < count) host::widen_or_round((float*)floats + at, (Narrow*)narrow + at, widens);
}

// All its work goes to the default stream. `kernels` is null for a function that leaves the GPU alone.
class Call final : host::Backend {
public:
    Call(const char* function, const Kernel* kernels, const Site* sites)
        : function(function), kernels(kernels), sites(sites) {}

    template <class Number>
    void scalar(const char* name, Number value) {
        inputs.push_back({name, host::bits(value)});
    }

    // An integer's perturbation is a double, whose adjoint is stored as the integer's.
    template <class Number, class Stored = Number>
    void scalar(const char* name, Number value, Memory adjoint) {
        if (!adjoint.data) fail(function, "the adjoint of '%s' is a null pointer", name);
        scalar(name, value);
        inputs.back().named = true;
        adjoints.push_back({adjoint.data, sizeof(Stored)});
        afterwards.push_back([this, adjoint, at = inputs.size() - 1] {
            const bool on_device = space_of(adjoint.data) == host::Space::device;
            Stored sum;
            on_device ? copy(&sum, adjoint.data, sizeof sum, host::Direction::to_host)
                      : (void)memcpy(&sum, adjoint.data, sizeof sum);
            using Wide = std::conditional_t<std::is_class_v<Number>, float, double>;
            sum = Stored(Wide(sum) + inputs[at].gradient);
            on_device ? copy(adjoint.data, &sum, sizeof sum, host::Direction::to_device)
                      : (void)memcpy(adjoint.data, &sum, sizeof sum);
        });
    }

    void array(const char* name, Memory array, Contents contents) {
        host::Input input = {name, host::bits(array.data), room_behind(array)};
        input.is_pointer = true, input.floats = contents.types, input.has_integers = contents.has_integers,
        input.space = space_of(array.data);
        if (Memory whole = array.data; input.space != host::Space::host && locate(function, whole))
            input.may_free = !whole.first;
        inputs.push_back(input);
    }

    void array(const char* name, Memory array, Contents contents, Memory adjoint) {
        this->array(name, array, contents);
        if (!array.data) return;
        host::Input& input = inputs.back();
        if (!adjoint.data) fail(function, "the adjoint of '%s' is a null pointer", name);
        if ((space_of(adjoint.data) == host::Space::device) != (input.space == host::Space::device))
            fail(function, "'%s' and its adjoint must both be on the GPU, or both on the host", name);
        if (array.exact && room_behind(adjoint) < input.size)
            fail(function, "the adjoint of '%s' has %lld bytes, and needs %lld", name, room_behind(adjoint),
                 input.size);
        input.named = true, input.adjoint = adjoint.data, input.size = std::min(input.size, room_behind(adjoint));
        adjoints.push_back({adjoint.data, adjoint.exact ? adjoint.end : 1});
    }

    // Of the module.
    void variable(const char* name, Memory memory, Contents contents) {
        array(name, memory, contents);
        inputs.back().space = host::Space::device, inputs.back().may_free = false;
    }

    // Gives the flattened result.
    std::vector<host::Operand> execute(host::Function record, int results, Size limit) {
        keep_apart();
        host::Options options;
        options.limit = limit;
        if (size_t free = 0, total = 0; kernels) {
            check(function, cudaDeviceSynchronize(), "before it started");
            check(function, cudaMemGetInfo(&free, &total), "to describe the GPU");
            options.available = free, options.processors = attribute(function, cudaDevAttrMultiProcessorCount);
        }
        std::vector<host::Operand> result(results);
        try {
            host::Statistics statistics;
            host::Runner(*this, options, statistics).execute(record, inputs, result);
            if (kernels) synchronize();
            for (const auto& step : afterwards) step();
        } catch (const host::Failure& failure) {
            const Site site = failure.site < 0 ? Site{"", "", ""} : sites[failure.site];
            const std::string cause = failure.cause.empty() ? site.cause : failure.cause;
            throw Error(std::string("the gradient of ") + function + ": " + site.place + cause + site.advice);
        }
        return result;
    }

private:
    static host::Space space_of(const void* pointer) {
        cudaPointerAttributes place;
        if (!pointer) return host::Space::host;
        if (cudaPointerGetAttributes(&place, pointer) != cudaSuccess) return cudaGetLastError(), host::Space::host;
        return place.type == cudaMemoryTypeUnregistered ? host::Space::host
               : place.type == cudaMemoryTypeDevice     ? host::Space::device
                                                        : host::Space::both;
    }

    Size room_behind(Memory memory) const {
        return memory.exact || (space_of(memory.data) != host::Space::host && locate(function, memory)) ? memory.end
                                                                                                        : host::FAR;
    }

    // An array ends where an adjoint starts, and its adjoint where an array does.
    void keep_apart() {
        const auto clip = [&](host::Input& input, const void* start, const void* other) {
            const Size gap = host::bits(other) - host::bits(start);
            if (!gap)
                fail(function, "an adjoint overlaps an array at '%s': give each adjoint memory of its own", input.name);
            if (gap > 0 && input.size != host::FAR) input.size = std::min(input.size, gap);
        };
        for (host::Input& input : inputs) {
            if (!input.is_pointer || !input.value) continue;
            for (const Memory& adjoint : adjoints) clip(input, (void*)input.value, adjoint.data);
            for (const host::Input& other : inputs) {
                if (!input.named || !other.is_pointer || !other.value) continue;
                clip(input, input.adjoint, (void*)other.value);
                if (other.adjoint == input.adjoint && other.value != input.value)
                    fail(function, "'%s' and '%s' have one adjoint: give each memory of its own", input.name,
                         other.name);
            }
        }
    }

    void* allocate(Size bytes) override { return *scratch.insert(rg::allocate(function, bytes, nullptr)).first; }
    void release(void* address) override {
        if (!scratch.erase(address)) cudaFree(address);
        else if (cudaFreeAsync(address, nullptr) == cudaErrorNotSupported) cudaGetLastError(), cudaFree(address);
    }
    void synchronize() override { check(function, cudaDeviceSynchronize(), "in a kernel"); }
    void fill(void* to, int byte, Size bytes) override {
        check(function, cudaMemsetAsync(to, byte, bytes), "to fill an array");
    }
    void launch(const host::Launch& launch) override { kernels[launch.kernel].launch(launch); }
    void pull_back(const host::Launch& launch) override { kernels[launch.kernel].pull_back(launch); }

    void copy(void* to, const void* from, Size bytes, host::Direction direction) override {
        const cudaError_t status = direction == host::Direction::within_device
                                       ? cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault)
                                       : cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
        check(function, status, "to copy an array");
    }

    template <class... Parameters>
    void for_each(void (*kernel)(Size, Parameters...), Size count, Parameters... arguments) {
        void* addresses[] = {&count, &arguments...};
        const dim3 grid((count + 255) / 256), block(256);
        if (count) check(function, cudaLaunchKernel(kernel, grid, block, addresses, 0, nullptr), "to sum adjoints");
    }

    void add(void* to, const void* from, Size bytes, host::Floats type) override {
        const Size count = bytes / host::Memory::size_of(type);
        if (type == host::F64) for_each(add_adjoints<double>, count, to, from);
        else if (type == host::F32) for_each(add_adjoints<float>, count, to, from);
        else if (type == host::I32) for_each(add_adjoints<unsigned>, count, to, from);
        else if (type == host::I64) for_each(add_adjoints<host::Bits>, count, to, from);
        else if (type == host::F16) for_each(add_adjoints<half, float>, count, to, from);
        else for_each(add_adjoints<bfloat16, float>, count, to, from);
    }

    void convert(void* floats, void* narrow, Size count, host::Floats type, bool widens) override {
        if (type == host::F16) for_each(convert_adjoints<half>, count, floats, narrow, widens);
        else for_each(convert_adjoints<bfloat16>, count, floats, narrow, widens);
    }

    // An exported gradient was compiled before the run could show what its arrays hold.
    static bool takes_floats_as_another_type(const host::Launch& launch) {
        const auto is_retyped = [](const host::Argument& argument) { return argument.named && argument.holds; };
        return std::any_of(launch.arguments.begin(), launch.arguments.end(), is_retyped);
    }

    bool prepare(host::Launch& launch) override {
        const Kernel& kernel = kernels[launch.kernel];
        if (!kernel.pull_back || takes_floats_as_another_type(launch)) return false;
        for (size_t at = 0; at < launch.arguments.size(); ++at) {
            host::Argument& argument = launch.arguments[at];
            const bool has_adjoint = kernel.needs[at] == 'n' || kernel.needs[at] == 'b';
            if (argument.named && !has_adjoint) return false;
            argument.named = has_adjoint, argument.read = kernel.needs[at] == 'r' || kernel.needs[at] == 'b';
        }
        return true;
    }

    [[noreturn]] void refuse(const host::Launch& launch) override {
        if (takes_floats_as_another_type(launch))
            throw host::Failure{"this kernel is given floats that have a derivative, and takes them as another type: "
                                "declare its parameter as a pointer to those floats"};
        const char* const refusal = kernels[launch.kernel].refusal;
        throw host::Failure{*refusal ? refusal : "an argument that is not named overlaps one that is: pass them apart"};
    }

    const char* const function;
    const Kernel* const kernels;
    const Site* const sites;
    std::vector<host::Input> inputs;
    std::vector<Memory> adjoints;
    std::vector<std::function<void()>> afterwards;
    std::set<void*> scratch;
};

}  // namespace rg::host_call
