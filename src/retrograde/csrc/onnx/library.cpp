// A custom-operator library for ONNX Runtime, which hands each run of DivGrad to frameworks/onnx/runtime.py.
//
// ONNX Runtime's C interface is a table of functions that only ever grows, so they are called by their places in it.
#include <stddef.h>
#include <stdint.h>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {

constexpr uint32_t VERSION = 16;  // the first in which an operator can report an error
constexpr size_t MOST_AXES = 64;
constexpr int FAIL = 1, INVALID_ARGUMENT = 2, FLOAT = 1, FLOAT16 = 10, DOUBLE = 11, CPU = -1;

enum Place {
    CreateStatus = 0,
    CreateCustomOpDomain = 26,
    CustomOpDomain_Add = 27,
    AddCustomOpDomain = 28,
    GetTensorMutableData = 51,
    GetTensorElementType = 60,
    GetDimensionsCount = 61,
    GetDimensions = 62,
    GetTensorTypeAndShape = 65,
    MemoryInfoGetId = 72,
    KernelContext_GetOutputCount = 89,
    KernelContext_GetInput = 90,
    KernelContext_GetOutput = 91,
    ReleaseTensorTypeAndShapeInfo = 99,
    KernelContext_GetGPUComputeStream = 193,
    GetTensorMemoryInfo = 194,
};

using Status = void*;  // null for success
void* const* table;

template <class Result = Status, class... Arguments>
Result call(Place place, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(table[place])(arguments...);
}

#define TRY(...) \
    if (const Status status = (__VA_ARGS__)) return status

struct Tensor {
    void* address;
    size_t rank;
    int64_t shape[MOST_AXES];
    int type;
};

struct Run {
    Tensor inputs[3];  // dY, A and B
    void* outputs[2];
    bool needed[2];
    void* stream;
    int device;
    char failure[1024];  // Python empties it if all went well
};

void (*compute)(Run*);

Status describe(void* value, Tensor& tensor) {
    void* facts;
    TRY(call(GetTensorTypeAndShape, value, &facts));
    Status status = call(GetTensorElementType, facts, &tensor.type);
    if (!status) status = call(GetDimensionsCount, facts, &tensor.rank);
    if (!status && tensor.rank > MOST_AXES) status = call(CreateStatus, INVALID_ARGUMENT, "DivGrad takes up to 64 axes");
    if (!status) status = call(GetDimensions, facts, tensor.shape, tensor.rank);
    call<void>(ReleaseTensorTypeAndShapeInfo, facts);
    return status ? status : call(GetTensorMutableData, value, &tensor.address);
}

// An `OrtCustomOp`, and then what sets this one apart. It has no state, so it serves as its own kernel.
struct Operator {
    using Self = const Operator*;

    uint32_t version = VERSION;
    void* create_without_status = nullptr;
    const char* (*name)(Self) = [](Self) { return "DivGrad"; };
    const char* (*provider)(Self) = [](Self self) {
        return self->on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    int (*input_type)(Self, size_t) = [](Self self, size_t) { return self->type; };
    size_t (*inputs)(Self) = [](Self) { return size_t(3); };
    int (*output_type)(Self, size_t) = input_type;
    size_t (*outputs)(Self) = [](Self) { return size_t(2); };
    void* compute_without_status = nullptr;
    void (*destroy)(Self) = [](Self) {};
    int (*input_is_optional)(Self, size_t) = [](Self, size_t) { return 0; };
    int (*output_is_optional)(Self, size_t) = [](Self, size_t) { return 1; };
    int (*input_memory)(Self, size_t) = [](Self, size_t) { return 0; };  // the provider's own
    void* for_variadic_operators[4] = {};
    Status (*create)(Self, void*, void*, Self*) = [](Self self, void*, void*, Self* kernel) -> Status {
        return *kernel = self, nullptr;
    };
    Status (*run)(Self, void*) = [](Self self, void* context) { return self->run_in(context); };
    void* of_later_versions[16] = {};

    int type;
    bool on_gpu;

    Operator(int type, bool on_gpu) : type(type), on_gpu(on_gpu) {}

    Status run_in(void* context) const {
        Run run = {{}, {}, {}, nullptr, CPU, "DivGrad was interrupted"};
        for (size_t at = 0; at < 3; ++at) {
            void *value, *place;
            TRY(call(KernelContext_GetInput, context, at, &value));
            TRY(describe(value, run.inputs[at]));
            if (!on_gpu) continue;
            TRY(call(GetTensorMemoryInfo, value, &place));
            TRY(call(MemoryInfoGetId, place, &run.device));
        }
        if (on_gpu) TRY(call(KernelContext_GetGPUComputeStream, context, &run.stream));
        size_t count;
        TRY(call(KernelContext_GetOutputCount, context, &count));
        for (size_t at = 0; at < count && at < 2; ++at) {
            const Tensor& like = run.inputs[1 + at];
            void* value = nullptr;  // and stays so if the output has no name
            TRY(call(KernelContext_GetOutput, context, at, like.shape, like.rank, &value));
            if ((run.needed[at] = value)) TRY(call(GetTensorMutableData, value, &run.outputs[at]));
        }
        compute(&run);
        return *run.failure ? call(CreateStatus, FAIL, +run.failure) : nullptr;
    }
};

const Operator operators[] = {{FLOAT16, false}, {FLOAT, false}, {DOUBLE, false},
                              {FLOAT16, true},  {FLOAT, true},  {DOUBLE, true}};

}  // namespace

EXPORTED void set_compute(void (*function)(Run*)) { compute = function; }

EXPORTED Status RegisterCustomOps(void* options, void* const* (*const* get_table)(uint32_t)) {
    static void* domain;  // sessions keep pointers into it, so it is never released
    if (!domain) {
        table = (*get_table)(VERSION);
        TRY(call(CreateCustomOpDomain, "com.microsoft", &domain));
        for (const Operator& each : operators) TRY(call(CustomOpDomain_Add, domain, &each));
    }
    return call(AddCustomOpDomain, options, domain);
}
