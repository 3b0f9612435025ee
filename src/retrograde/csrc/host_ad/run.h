// Runs a printed host function, and then its backward pass.
#pragma once

#include "custom.h"
#include "launches.h"
#include "twins.h"

namespace rg::host_ad {

class Runner final : public Run {
public:
    Runner(Backend& backend, Options options, Statistics& statistics)
        : machine(backend, options, statistics, site), is_repeat(options.is_repeat) {
        processors = options.processors;
    }

    ~Runner() {
        for (void* address : freed_arguments) machine.backend.release(address);
    }

    void execute(Function function, std::vector<Input>& inputs, std::vector<Operand>& results) {
        record(function, inputs, results);
        if (std::any_of(inputs.begin(), inputs.end(), [](const Input& input) { return input.named; }))
            reverse(inputs, results);
    }

    // The forward pass. Every array stays as this leaves it until `reverse`, which alone uses the adjoints.
    void record(Function function, std::vector<Input>& inputs, std::vector<Operand>& results) try {
        site = -1;
        arguments = declare(inputs);
        function(*this, arguments.data(), results.data());
        site = -1;
        require_nothing_handed_out();
        for (size_t at = 0; at < memory.all().size(); ++at)
            if (memory[at].argument) machine.on_host({&memory[at], 0});
    } catch (Failure& failure) {
        if (failure.site < 0) failure.site = site;
        throw;
    }

    // Adds the gradient of the named arrays' seeds, and of the result's floats, to the named inputs' adjoints. It uses
    // up the record. An output that turns out to have no seed may lose its name first.
    void reverse(std::vector<Input>& inputs, const std::vector<Operand>& results) try {
        for (Block& block : memory.all())
            for (const Input* input : block.inputs) block.useful |= input->named;
        machine.records = machine.remembers = false;
        tape.turn();
        for (const Operand& result : results) tape.use(result.id), tape.accumulate(result.id, 1);
        tape.mark(site);
        site = -1;
        machine.history.turn();
        tape.reverse(site);
        for (Block& block : memory.all()) machine.shadows.round(block);
        for (size_t at = 0; at < inputs.size(); ++at) inputs[at].gradient = tape.adjoint(arguments[at].id);
    } catch (Failure& failure) {
        if (failure.site < 0) failure.site = site;
        throw;
    }

    Id depend(Id id, Id source, double slope) override { return tape.depend(id, source, slope); }
    Id obstruct(Id id, Id source) override { return tape.obstruct(id, source, site); }

    Id load(const void* address, Size bytes, Floats type) override {
        const Place place = on_host(address, bytes, "reads");
        if (place.block->varied && place.block->floats & (I32 | I64))
            fail("host code cannot differentiate integers: use floats");
        const auto is_zero = [](char byte) { return !byte; };  // as is an integer that was only cleared
        if (!type && place.block->varied && !place.block->has_integers &&
            !std::all_of(place.address(), place.address() + bytes, is_zero))
            fail("this reads floats that have a derivative as integers or bytes, which loses it: use memcpy, or a "
                 "pointer to floats");
        if (!machine.records) return 0;
        const Floats held = place.block->contents.within(Range{0, bytes} + place.offset);
        if (held & BITS || (held && !(held & type) && !(held & (held - 1)))) return tape.reinterpret(site);
        return type && place.block->varied ? tape.load(place, type) : 0;
    }

    void store(void* address, Size bytes, Floats type, Id id) override {
        const Place place = on_host(address, bytes, "writes");
        Machine::note_write(*place.block, type, !type);
        place.block->contents.set(Range{0, bytes} + place.offset, !id ? 0 : type ? type : BITS);
        if (id && type) tape.vary(*place.block);
        if (place.block->varied && machine.records) type ? tape.store(place, type, id) : tape.clear(place, bytes);
    }

    void load_pointer(const void* address) override {
        const Block& block = *on_host(address, sizeof address, "reads").block;
        const Block* target = memory.look_up(read<void*>(address), 0).block;
        if (block.argument && !handed_out.count(address) && target && target->size == FAR)
            throw Failure{"this follows a pointer in " + block.describe() + " to an array that it cannot identify"};
    }

    void store_pointer(void* address) override {
        store(address, sizeof address, 0, 0);
        if (memory.look_up(address, sizeof address).block->argument) handed_out[address] = site;
    }

    void* allocate(Size bytes, Space space) override { return machine.allocate(bytes, space).base; }

    void* table(const void* contents, Size bytes) override {
        Block& block = machine.allocate(bytes, Space::host);
        memcpy(block.base, contents, bytes);
        return block.base;
    }

    Size size_of(void* allocation) override {
        const Block& block = *memory.find(allocation, 0, "reallocates").block;
        if (block.argument) throw Failure{"this reallocates " + block.describe() + ", which is the caller's"};
        return block.size;
    }

    void release(void* address) override {
        if (!address) return;
        const Place place = memory.find(address, 0, "frees");
        if (place.offset) throw Failure{"this frees a pointer into the middle of " + place.block->describe()};
        if (place.block->may_free) freed_arguments.push_back(address);
        if (place.block->argument) machine.on_host(place);
        twins.release(*place.block);
        machine.release(*place.block);
    }

    void copy(void* to, const void* from, Size bytes) override {
        if (!bytes) return;
        const Place source = machine.on_host(memory.find(from, bytes, "copies from"));
        machine.copy(machine.on_host(memory.find(to, bytes, "copies to")), source, bytes);
    }

    void fill(void* to, int byte, Size bytes) override {
        if (bytes) machine.fill(machine.on_host(memory.find(to, bytes, "fills")), byte, bytes);
    }

    void launch(const Kernel& kernel, const Shape& shape, const Operand* operands) override {
        if (shape.grid[0] && shape.grid[1] && shape.grid[2]) LaunchEvent::run(machine, kernel, shape, operands);
    }

    void poll() override { machine.backend.poll(); }

    double milliseconds() override {
        machine.backend.synchronize();
        has_read_the_time = true;
        return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
    }

    int print(const char* stream, const char* format, ...) override {
        va_list values;
        va_start(values, format);
        const int count = is_repeat ? std::vsnprintf(nullptr, 0, format, values)
                                    : std::vfprintf(stream ? stderr : stdout, format, values);
        va_end(values);
        return count;
    }

    long long seconds() override { return has_read_the_time = true, std::time(nullptr); }
    void seed(unsigned seed) override { has_fixed_seed = !has_read_the_time, std::srand(seed); }

    int random() override {
        if (is_repeat && !has_fixed_seed)
            fail("this derivative runs the function again, and rand would then give other numbers: call srand first, "
                 "with a seed that is an argument");
        return std::rand();
    }

    [[noreturn]] void fail(const char* cause) override { throw Failure{cause}; }

    void enter(void* const* pointers, int pointer_count, const Id* ids, int id_count,
               bool has_pullback) override {
        call = std::make_unique<CustomEvent>(machine, shadows, pointers, pointer_count,
                                             std::vector<Id>(ids, ids + id_count), has_pullback);
        machine.records = false;
    }

    void leave(Pullback* pullback, Id* results, int result_count) override {
        if (call->finish(pullback, results, result_count)) tape.add(std::move(call), site);
        machine.records = true;
    }

    void* shadow(const void* pointer) override {
        const Place place = memory.look_up(pointer, 0);
        const auto found = shadows.find(place.block);
        return found == shadows.end() ? nullptr : found->second->base + place.offset;
    }

    void lend(const void* pointer, bool is_written, Floats floats, bool has_integers) override {
        if (!pointer) return;
        Block& block = *machine.on_host(memory.find(pointer, 0, "call is given")).block;
        if (is_written) Machine::note_write(block, floats, has_integers);
        if (!block.on_device()) return;
        std::vector<Use> uses{{&block, block.whole(), {0, 0}, true}};
        if (is_written && machine.remembers) machine.history.record(uses, nullptr);
        machine.backend.synchronize();  // that code may use any stream
        has_lent_device_memory = true;
    }

    void take_back() override {
        if (std::exchange(has_lent_device_memory, false)) machine.backend.synchronize();
    }

    void pair(const void* pointer, void* tangent) override { twins.pair(pointer, tangent); }
    void* twin(const void* pointer, bool gets_tangents) override { return twins.of(pointer, gets_tangents); }
    bool has_tangents(const void* pointer, Size bytes) override { return twins.has_tangents(pointer, bytes); }
    void copy_tangents(void* to, const void* from, Size bytes) override { twins.copy(to, from, bytes); }

private:
    Place on_host(const void* address, Size bytes, const char* verb) {
        const Place place = memory.find(address, bytes, verb);
        if (place.block->on_device())
            throw Failure{"this host code " + std::string(verb) + " device memory (" + place.block->describe() +
                          "): use cudaMemcpy"};
        return machine.on_host(place);
    }

    void require_nothing_handed_out() {
        for (const auto& [address, where] : handed_out) {
            const Block* holder = memory.look_up(address, sizeof address).block;
            const Block* target = holder ? memory.look_up(read<void*>(address), 0).block : nullptr;
            if (target && !target->argument)
                throw Failure{
                    holder->describe() + " outlives the call, and points to memory that is freed when it ends", where};
        }
    }

    std::vector<Operand> declare(std::vector<Input>& inputs) {
        std::vector<Operand> declared;
        std::vector<Input*> arrays;
        for (Input& input : inputs) {
            declared.push_back({input.value, input.named && !input.is_pointer ? tape.new_id() : 0, {}});
            if (input.is_pointer && input.value) arrays.push_back(&input);
        }
        std::stable_sort(arrays.begin(), arrays.end(),
                         [](const Input* a, const Input* b) { return a->value < b->value; });
        Block* last = nullptr;
        for (Input* input : arrays) {
            char* const base = reinterpret_cast<char*>(input->value);
            char* const adjoint = input->named ? static_cast<char*>(input->adjoint) : nullptr;
            const Size offset = last ? base - last->base : 0;
            if (last && offset < (last->size == FAR ? 1 : last->size)) {
                if (adjoint != (last->shadow ? last->shadow + offset : nullptr))
                    throw Failure{"'" + std::string(input->name) + "' overlaps " + last->describe() +
                                  ", and their adjoints do not overlap likewise: pass them apart"};
                last->size = std::min(std::max(last->size, offset + input->size), FAR);
                if (input->space == Space::both) last->space = Space::both;
            } else {
                last = &memory.declare(base, input->size, input->space);
                last->argument = input->name, last->may_free = input->may_free;
                last->shadow = adjoint, last->varied = adjoint;
                if (last->on_device()) machine.history.begin(*last, true);
            }
            last->inputs.push_back(input);
            last->read_only |= input->read_only;
            last->floats |= input->floats;
            last->has_integers |= input->has_integers;
            if (adjoint) last->contents.set(Range{0, input->size} + (base - last->base), input->floats);
        }
        return declared;
    }

    Machine machine;
    Memory& memory = machine.memory;
    Tape& tape = machine.tape;
    Twins twins{machine};
    std::vector<Operand> arguments;
    CustomEvent::Lent shadows;
    std::unique_ptr<CustomEvent> call;
    std::vector<void*> freed_arguments;
    std::map<const void*, int> handed_out;  // where pointers were stored in the caller's memory, and by which site
    bool has_lent_device_memory = false;
    const bool is_repeat;
    bool has_read_the_time = false, has_fixed_seed = false;
};

}  // namespace rg::host_ad
