// Forward mode's memory. An allocation's twin has its layout and holds its tangents; to the run it is one like any other.
#pragma once

#include "transfers.h"

namespace rg::host_ad {

class Twins {
public:
    explicit Twins(Machine& machine) : machine(machine) {}

    // The caller gives the twins of its named arrays.
    void pair(const void* pointer, void* tangent) {
        if (!pointer) return;
        const Place place = machine.memory.find(pointer, 0, "is given");
        const Place given = machine.memory.find(tangent, 0, "is given");
        const Twin twin = {given.address() - place.offset, true, nullptr};
        const std::string whose = "the tangent of " + place.block->describe();
        if (given.block->space != place.block->space) throw Failure{whose + " must be on the same device"};
        if (twins.emplace(place.block, twin).first->second.origin != twin.origin)
            throw Failure{whose + " must overlap other tangents as the arrays do: pass them apart"};
    }

    // Any other starts as zeros, when it is first needed.
    void* of(const void* pointer, bool gets_tangents) {
        const Place place = machine.memory.look_up(pointer, 0);
        if (!place.block) return nullptr;
        Twin& twin = twins[place.block];
        if (!twin.origin) {
            if (place.block->size == FAR)
                throw Failure{place.block->describe() + " needs a tangent, and has no size: name it, or pass rg::sized"};
            twin.own = &machine.allocate(place.block->size, place.block->space);
            twin.origin = twin.own->base;
            if (twin.own->on_device() && twin.own->size) machine.fill({twin.own, 0}, 0, twin.own->size);
        }
        twin.has_tangents |= gets_tangents;
        return twin.origin + place.offset;
    }

    // In these bytes on the host, or with none, anywhere in the allocation.
    bool has_tangents(const void* pointer, Size bytes) {
        const Twin* twin = find(pointer, bytes);
        if (!twin || !twin->has_tangents || !bytes) return twin && twin->has_tangents;
        const char* const start = place_of(pointer, bytes, false).address();
        return std::any_of(start, start + bytes, [](char byte) { return byte; });
    }

    // After a copy, or with no source after anything else that overwrites floats.
    void copy(void* to, const void* from, Size bytes) {
        if (!bytes) return;
        if (const Twin* source = from ? find(from, bytes) : nullptr)
            machine.copy(place_of(to, bytes, source->has_tangents), place_of(from, bytes, false), bytes);
        else if (find(to, bytes))
            machine.fill(place_of(to, bytes, false), 0, bytes);
    }

    void release(const Block& block) {
        const auto found = twins.find(&block);
        if (found == twins.end()) return;
        if (found->second.own) machine.release(*found->second.own);
        twins.erase(found);
    }

private:
    struct Twin {
        char* origin = nullptr;
        bool has_tangents = false;  // some may not be zero
        Block* own = nullptr;       // null if it is the caller's
    };

    const Twin* find(const void* pointer, Size bytes) {
        const auto found = twins.find(machine.memory.look_up(pointer, bytes).block);
        return found == twins.end() ? nullptr : &found->second;
    }

    Place place_of(const void* pointer, Size bytes, bool gets_tangents) {
        return machine.on_host(machine.memory.find(of(pointer, gets_tangents), bytes, "copies"));
    }

    Machine& machine;
    std::map<const Block*, Twin> twins;
};

}  // namespace rg::host_ad
