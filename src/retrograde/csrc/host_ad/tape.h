// The record of a run: what its numbers depend on, what it loaded and stored, and its larger events.
#pragma once

#include "shadows.h"

namespace rg::host_ad {

// A copy, a launch or a call with a custom derivative.
struct Event {
    int site = 0;

    virtual ~Event() {}
    // Marks what it reads as useful, if what it writes is. Throws if it then has no derivative.
    virtual bool mark() = 0;
    virtual void reverse() = 0;
};

class Tape {
public:
    Tape(Backend& backend, Memory& memory, Shadows& shadows) : backend(backend), memory(memory), shadows(shadows) {}

    Id new_id() {
        if (count == ~0u) throw Failure{"the host's own arithmetic is too long to record: move it into a kernel"};
        return ++count;
    }

    Id depend(Id id, Id source, double slope) { return add(Kind::depend, id, source, bits(slope)); }
    Id obstruct(Id id, Id source, int site) { return add(Kind::obstruct, id, source, site); }

    // The id of a number that was read as another type than it has its derivative in.
    Id reinterpret(int site) {
        entries.push_back({Kind::reinterpret, 0, new_id(), 0, Bits(site)});
        return count;
    }

    Id load(Place place, Floats type) {
        entries.push_back({Kind::load, type, new_id(), place.block->number, Bits(place.offset)});
        return count;
    }

    void store(Place place, Floats type, Id id) {
        entries.push_back({Kind::store, type, id, place.block->number, Bits(place.offset)});
    }

    void clear(Place place, Size bytes) {
        entries.push_back({Kind::clear, 0, Id(bytes), place.block->number, Bits(place.offset)});
    }

    // From here on the block has an adjoint.
    void vary(Block& block) {
        if (!std::exchange(block.varied, true)) entries.push_back({Kind::vary, 0, 0, block.number, 0});
    }

    void add(std::unique_ptr<Event> event, int site) {
        event->site = site;
        entries.push_back({Kind::event, 0, 0, unsigned(events.size()), 0});
        events.push_back(std::move(event));
    }

    // The backward pass.

    void turn() {
        adjoints.resize(count + 1);
        useful_ids.resize(count + 1);
    }

    bool is_useful(Id id) const { return id && useful_ids[id]; }
    void use(Id id) { useful_ids[id] = true; }
    void accumulate(Id id, double adjoint) { adjoints[id] += adjoint; }

    double adjoint(Id id) {
        for (auto cell = cells.lower_bound({id, 0, 0}); cell != cells.end() && std::get<0>(cell->first) == id;) {
            const Floats type = std::get<2>(cell->first);
            char sum[8];
            backend.copy(sum, cell->second.get(), Memory::size_of(type), Direction::to_host);
            adjoints[id] += Memory::get(sum, type);
            cell = cells.erase(cell);
        }
        return id ? adjoints[id] : 0;
    }

    // Where kernels add up a scalar's adjoint. It is read only when needed, as that waits for the device.
    void* cell(Id id, int position, Floats type) {
        Owned& cell = cells[{id, position, is_narrow(type) ? Floats(F32) : type}];
        if (!cell) backend.fill((cell = device_memory(backend, 8)).get(), 0, 8);
        return cell.get();
    }

    // Finds the events that matter, and refuses what has no derivative, before any adjoint changes.
    void mark(int& site) {
        for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
            if (entry->type) shadows.expect(memory[entry->other], entry->range(), entry->layout());
            if (entry->kind == Kind::event) {
                site = events[entry->other]->site;
                if (!events[entry->other]->mark()) events[entry->other].reset();
            } else if (entry->kind == Kind::store) {
                if (memory[entry->other].useful) use(entry->id);
            } else if (entry->kind != Kind::clear && is_useful(entry->id)) {
                if (entry->kind == Kind::obstruct) throw Failure{"", int(entry->detail)};
                if (entry->kind == Kind::reinterpret)
                    throw Failure{"this reads the bits of floats that have a derivative, as another type",
                                  int(entry->detail)};
                entry->kind == Kind::load ? void(memory[entry->other].useful = true) : use(entry->other);
            }
        }
    }

    void reverse(int& site) {
        for (; !entries.empty(); entries.pop_back()) {
            const Entry entry = entries.back();
            if (entry.kind == Kind::event) {
                if (const std::unique_ptr<Event> event = std::move(events[entry.other]))
                    site = event->site, event->reverse();
            } else if (entry.kind == Kind::vary) {
                shadows.drop(memory[entry.other]);
            } else if (entry.kind == Kind::clear) {
                shadows.clear(memory[entry.other], Range{0, entry.id} + Size(entry.detail));
            } else if (entry.kind == Kind::store) {
                if (!shadows.exist(memory[entry.other])) continue;
                const auto [shadow, type] = shadow_of(entry);
                accumulate(entry.id, Memory::get(shadow, type));
                Memory::put(shadow, type, 0);
            } else if (const double seed = adjoint(entry.id); seed != 0 && entry.kind == Kind::depend) {
                accumulate(entry.other, seed * bit_cast<double>(entry.detail));
            } else if (seed != 0 && entry.kind == Kind::load) {
                const auto [shadow, type] = shadow_of(entry);
                Memory::put(shadow, type, Memory::get(shadow, type) + seed);
            }
        }
    }

private:
    enum class Kind : unsigned char { depend, obstruct, reinterpret, load, store, clear, vary, event };

    struct Entry {
        Kind kind;
        Floats type;     // of a load or a store
        Id id;           // or a count of bytes
        unsigned other;  // an id, a block or an event
        Bits detail;     // a slope, a site or an offset

        Range range() const { return Range{0, Memory::size_of(type)} + Size(detail); }
        Layout layout() const { return Layout::of(type, range()); }
    };

    std::pair<char*, Floats> shadow_of(const Entry& access) {
        const Layout layout = access.layout();
        return {shadows.of(memory[access.other], access.range(), layout), layout.sums_of(access.type)};
    }

    Id add(Kind kind, Id id, Id source, Bits detail) {
        if (!source) return id;
        entries.push_back({kind, 0, id ? id : new_id(), source, detail});
        return entries.back().id;
    }

    Backend& backend;
    Memory& memory;
    Shadows& shadows;
    std::deque<Entry> entries;
    std::vector<std::unique_ptr<Event>> events;
    Id count = 0;
    std::vector<double> adjoints;
    std::vector<bool> useful_ids;
    std::map<std::tuple<Id, int, Floats>, Owned> cells;
};

}  // namespace rg::host_ad
