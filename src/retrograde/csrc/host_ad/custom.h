// A call whose inside is not recorded. Its pullback, if it has one, sees memory as it was before the call.
#pragma once

#include "transfers.h"

namespace rg::host_ad {

class CustomEvent : public Event {
public:
    using Lent = std::map<const Block*, Block*>;

    CustomEvent(Machine& machine, Lent& shadows, void* const* pointers, int count, std::vector<Id> arguments,
                bool has_pullback)
        : machine(machine), shadows(shadows), arguments(std::move(arguments)), given(pointers, pointers + count) {
        for (Id id : this->arguments) is_active |= id != 0;
        for (int at = 0; at < count; ++at) {
            places.push_back(machine.memory.look_up(pointers[at], 0));  // a library's handle lies in no block
            if (!places.back().block) continue;
            Block* block = machine.on_host(places.back()).block;
            is_active |= block->varied;
            kept[block].writes = block->writes;
        }
        if (!is_active || !has_pullback) return;
        for (auto& [block, before] : kept) {
            if (block->size == FAR) continue;
            const Size padding = block->on_device() ? block->misalignment() : 0;
            before.memory =
                block->on_device() ? device_memory(machine.backend, block->size + padding) : host_memory(block->size);
            before.contents = before.memory.get() + padding;
            machine.memory.copy(before.contents, block->on_device(), block->base, block->on_device(), block->size);
        }
    }

    // Whether it belongs on the tape.
    bool finish(Pullback* code, Id* ids, int count) {
        pullback.reset(code);
        for (auto& [block, before] : kept) {
            machine.on_host({block, 0});
            block->host_is_newer = true;  // the device's copy was made off the tape
            before.is_written = block->writes != before.writes;
            if (is_active && before.is_written && block->floats) {
                machine.tape.vary(*block);
                if (!block->has_integers) block->contents.set(block->whole(), block->floats);
            }
            before.is_varied = block->varied;
        }
        for (int at = 0; at < count; ++at) results.push_back(ids[at] = is_active ? machine.tape.new_id() : 0);
        return is_active;
    }

    bool mark() override {
        bool is_useful = false;
        for (Id id : results) is_useful |= machine.tape.is_useful(id);
        for (auto& [block, before] : kept) is_useful |= before.is_written && block->useful;
        if (!is_useful) return false;
        if (!pullback) throw Failure{};  // the site has the cause
        for (Id id : arguments) machine.tape.use(id);
        for (auto& [block, before] : kept) {
            block->useful = true;
            if (before.is_varied && !before.is_written && block->size != FAR)
                before.layout = Layout::of(block->floats, block->whole());
            machine.shadows.expect(*block, block->whole(), before.layout);
            if (block->size == FAR && (block->writes != before.writes || !before.is_varied))
                throw Failure{"this call's custom derivative needs " + block->describe() +
                              " as it was, with an adjoint, but its "
                              "size is not known: copy it to a buffer of the function's own"};
        }
        return true;
    }

    void reverse() override {
        Memory& memory = machine.memory;
        const size_t first = memory.all().size();
        std::map<Block*, Block*> copies;
        for (auto& [block, before] : kept) {
            if (!before.is_varied || before.layout.narrow)
                before.scratch = memory.zeros(block->size, block->on_device());
            Block& copy = before.contents ? declare(*block, before.contents) : *block;
            shadows[copies[block] = &copy] =
                &declare(*block, before.scratch ? before.scratch.get() : machine.shadows.of(*block, block->whole()));
        }
        std::vector<double> seeds, adjoints(arguments.size());
        for (size_t at = 0; at < places.size(); ++at)
            if (places[at].block) given[at] = copies[places[at].block]->base + places[at].offset;
        for (Id id : results) seeds.push_back(machine.tape.adjoint(id));
        (*pullback)(given.data(), seeds.data(), adjoints.data());
        for (size_t at = 0; at < arguments.size(); ++at) machine.tape.accumulate(arguments[at], adjoints[at]);
        for (auto& [copy, shadow] : shadows) machine.on_host({shadow, 0});
        shadows.clear();
        for (auto& [block, before] : kept)
            if (before.layout.narrow) machine.shadows.add_narrow(*block, before.scratch.get(), before.layout);
        for (size_t at = first; at < memory.all().size(); ++at) machine.release(memory[at]);
    }

private:
    struct Before {
        Size writes = 0;
        bool is_written = false, is_varied = false;
        Layout layout;  // if narrow, the pullback adds to zeros, and those are added in float
        Owned memory, scratch;
        char* contents = nullptr;
    };

    Block& declare(const Block& like, char* base) {
        Block& block = machine.memory.declare(base, like.size, like.space);
        block.argument = like.argument;
        return block;
    }

    Machine& machine;
    Lent& shadows;
    std::vector<Id> arguments, results;
    std::vector<void*> given;
    std::vector<Place> places;
    std::map<Block*, Before> kept;
    std::unique_ptr<Pullback> pullback;
    bool is_active = false;
};

}  // namespace rg::host_ad
