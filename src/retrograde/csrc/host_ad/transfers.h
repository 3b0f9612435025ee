// Copies and fills, forwards and back, and what all of a run's events share.
#pragma once

#include "history.h"
#include "tape.h"

namespace rg::host_ad {

class Machine {
public:
    Machine(Backend& backend, Options options, Statistics& statistics, const int& site)
        : backend(backend),
          memory(backend),
          shadows(backend, memory),
          history(backend, options, statistics),
          tape(backend, memory, shadows),
          site(site) {}

    Backend& backend;
    Memory memory;
    Shadows shadows;
    History history;
    Tape tape;
    const int& site;
    bool records = true;    // false within a call that has a custom derivative
    bool remembers = true;  // false in the backward pass

    Block& allocate(Size bytes, Space space) {
        Block& block = memory.allocate(bytes, space);
        if (block.on_device()) history.begin(block, false);
        return block;
    }

    void release(Block& block) {
        if (block.twin) release(*block.twin);
        if (block.on_device() && remembers) history.end(block);
        memory.forget(block);
        block.memory.reset();
    }

    // Brings the host's copy of managed memory up to date.
    Place on_host(Place place) {
        Block& block = *place.block;
        if (block.device_is_newer) {
            block.device_is_newer = false;
            copy({&block, 0}, {block.twin, 0}, block.size);
            block.host_is_newer = false;
        }
        return place;
    }

    Place on_device(Place place) {
        Block& block = *place.block;
        if (block.on_device()) return place;
        if (!block.twin) block.twin = &allocate(block.size, Space::device);
        if (std::exchange(block.host_is_newer, false)) copy({block.twin, 0}, {&block, 0}, block.size);
        return {block.twin, place.offset};
    }

    static void note_write(Block& block, Floats floats, bool integers) {
        if (block.read_only) throw Failure{"this writes to " + block.describe() + ", which is read-only"};
        ++block.writes;
        for (Input* input : block.inputs) input->written = true;
        block.floats |= floats;
        block.has_integers |= integers;
        block.host_is_newer = true;
    }

    void copy(Place to, Place from, Size bytes) {
        Block &target = *to.block, &source = *from.block;
        if (bytes == target.size && &target != &source && !target.varied) target.floats = 0;
        note_write(target, source.floats, source.has_integers);
        if (target.on_device() && remembers) remember_copy(to, from, bytes);
        memory.copy(to.address(), target.on_device(), from.address(), source.on_device(), bytes);
        target.contents.copy(to.offset, source.contents, Range{0, bytes} + from.offset);
        if (!records || !(source.varied || target.varied)) return;
        if (source.varied) tape.vary(target);
        tape.add(std::make_unique<Transfer>(*this, to, source.varied ? from : Place{}, bytes), site);
    }

    void fill(Place to, int byte, Size bytes) {
        Block& target = *to.block;
        note_write(target, 0, byte != 0);
        if (target.on_device() && remembers)
            remember({replacing(to, bytes)},
                     [=, &backend = backend](char* const* at) { backend.fill(at[0] + to.offset, byte, bytes); });
        memory.fill(to.address(), target.on_device(), byte, bytes);
        target.contents.set(Range{0, bytes} + to.offset, 0);
        if (records && target.varied) tape.add(std::make_unique<Transfer>(*this, to, Place{}, bytes), site);
    }

private:
    // The reverse of a copy, or of a fill if it has no source.
    struct Transfer : Event {
        Machine& machine;
        Place to, from;
        Size bytes;
        Floats floats;

        Transfer(Machine& machine, Place to, Place from, Size bytes)
            : machine(machine), to(to), from(from), bytes(bytes), floats(from.block ? from.block->floats : 0) {}

        bool mark() override {
            if (!to.block->useful) return false;
            if (floats & (floats - 1))
                throw Failure{"this copies memory that mixes floats of several types: keep them in separate arrays"};
            if (!from.block) return true;
            for (const Place place : {to, from}) machine.shadows.expect(*place.block, range(place), layout());
            return from.block->useful = true;
        }

        void reverse() override {
            Shadows& shadows = machine.shadows;
            if (!from.block || !shadows.exist(*to.block)) return shadows.clear(*to.block, range(to));
            Memory& memory = machine.memory;
            const Size size = bytes * layout().scale();
            const Floats type = layout().sums_of(floats);
            const bool seed_on_device = to.block->on_device();
            const bool on_device = from.block->on_device(), is_first = !shadows.exist(*from.block);
            char* seed = shadows.of(*to.block, range(to), layout());
            char* adjoint = shadows.of(*from.block, range(from), layout());
            Owned moved;
            if (is_first) {
                memory.copy(adjoint, on_device, seed, seed_on_device, size);
            } else if (on_device == seed_on_device && from.block != to.block) {
                memory.add(adjoint, seed, on_device, size, type);
            } else {
                moved = on_device ? device_memory(machine.backend, size) : host_memory(size);
                memory.copy(moved.get(), on_device, seed, seed_on_device, size);
            }
            memory.fill(seed, seed_on_device, 0, size);
            if (moved) memory.add(adjoint, moved.get(), on_device, size, type);
        }

        Range range(Place place) const { return Range{0, bytes} + place.offset; }
        Layout layout() const { return to.offset % 2 ? Layout{} : Layout::of(floats, range(from)); }
    };

    static Use replacing(Place to, Size bytes) {
        return {to.block, Range{0, bytes} + to.offset, {0, 0}, false, bytes == to.block->size};
    }

    void remember(std::vector<Use> uses, decltype(Step::run) run) { history.record(uses, std::move(run)); }

    void remember_copy(Place to, Place from, Size bytes) {
        std::vector<Use> uses{replacing(to, bytes)};
        if (from.block->on_device()) {
            if (from.block != to.block) uses.push_back({from.block});
            uses.back().is_read = true;
            return remember(uses, [=, &backend = backend, source = uses.size() - 1](char* const* at) {
                backend.copy(at[0] + to.offset, at[source] + from.offset, bytes, Direction::within_device);
            });
        }
        const auto sent = std::make_shared<std::vector<char>>();
        remember(uses, [=, &backend = backend](char* const* at) {
            backend.copy(at[0] + to.offset, sent->data(), bytes, Direction::to_device);
        });
        if (history.has_checkpoints()) sent->assign(from.address(), from.address() + bytes);
    }
};

}  // namespace rg::host_ad
