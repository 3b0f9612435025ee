// The adjoints of a run's memory.
//
// A block's shadow has the block's own layout. A sum in 16 bits would stall, so the adjoints of 16-bit floats move to
// a second array, of floats at twice the offset. They are rounded back only when those bytes are needed in the block's
// layout: for another type, for a custom derivative, or for the caller at the end.
#pragma once

#include "memory.h"
#include "widening.cuh"

namespace rg::host_ad {

inline bool is_narrow(Floats type) { return type == F16 || type == BF16; }

// How the adjoints of some bytes are held: as floats that stand for a 16-bit type, or as the bytes themselves are.
struct Layout {
    Floats narrow = 0;

    static Layout of(Floats type, Range range) {
        return {is_narrow(type) && range.begin % 2 == 0 && range.end % 2 == 0 ? type : Floats(0)};
    }

    Size scale() const { return narrow ? 2 : 1; }
    Floats sums_of(Floats type) const { return narrow ? Floats(F32) : type; }
};

class Shadows {
public:
    Shadows(Backend& backend, Memory& memory) : backend(backend), memory(memory) {}

    // Call for each use of adjoints, before the first is made.
    void expect(const Block& block, Range range, Layout layout) {
        if (!layout.narrow) return;
        Widened& own = widened[&block];
        own.range = own.range | range, own.type = layout.narrow;
    }

    // False while all of them are zero.
    bool exist(const Block& block) const {
        const auto found = widened.find(&block);
        return block.shadow || (found != widened.end() && found->second.memory);
    }

    // Where the adjoints of `range` start.
    char* of(Block& block, Range range, Layout layout = {}) {
        Widened* const own = open(block);
        if (own) hold(block, *own, Range{range.begin - range.begin % 2, range.end + range.end % 2}, layout.narrow);
        return layout.narrow ? own->origin + 2 * range.begin : native(block) + range.begin;
    }

    void clear(Block& block, Range range) {
        if (!exist(block)) return;
        Widened* const own = open(block);
        if (own && (range.begin % 2 || range.end % 2)) of(block, range);
        if (block.shadow) memory.fill(block.shadow + range.begin, block.on_device(), 0, range.size());
        if (const Range part = own ? own->range & range : Range{0, 0}; !part.empty())
            memory.fill(own->origin + 2 * part.begin, block.on_device(), 0, 2 * part.size());
    }

    // Adds an array of 16-bit floats to the adjoints of the whole block.
    void add_narrow(Block& block, char* terms, Layout layout) {
        const Owned floats = memory.zeros(2 * block.size, block.on_device());
        convert(floats.get(), terms, block.size / 2, layout.narrow, true, block.on_device());
        memory.add(of(block, block.whole(), layout), floats.get(), block.on_device(), 2 * block.size, F32);
    }

    // Leaves them all in the block's own layout.
    void round(Block& block) {
        if (const auto found = widened.find(&block); found != widened.end() && found->second.memory)
            hold(block, found->second, found->second.range, 0);
    }

    void drop(Block& block) {
        block.shadow = nullptr;
        block.shadow_memory.reset();
        widened.erase(&block);
    }

private:
    struct Widened {
        Range range = {0, 0};  // spans all that is used as 16-bit floats
        Floats type = 0;
        char* origin = nullptr;  // where the adjoint at offset 0 would be
        Owned memory;
        std::map<Size, Floats> held;  // from each offset to the next: the type that is held as floats, or 0
    };

    char* native(Block& block) {
        if (block.shadow) return block.shadow;
        require_size(block);
        const Size padding = block.on_device() ? block.misalignment() : 0;
        block.shadow_memory = memory.zeros(block.size + padding, block.on_device());
        return block.shadow = block.shadow_memory.get() + padding;
    }

    static void require_size(const Block& block) {
        if (block.size == FAR)
            throw Failure{block.describe() +
                          " carries a derivative, and its size is not known: name it, and give it an adjoint"};
    }

    // Widens the whole range at once, which spares a conversion for each launch that takes a part of it.
    Widened* open(Block& block) {
        const auto found = widened.find(&block);
        if (found == widened.end()) return nullptr;
        Widened& own = found->second;
        if (own.memory) return &own;
        if (!block.shadow) require_size(block);
        const Size padding = 2 * ((block.misalignment() + own.range.begin) % 16);
        own.memory = memory.zeros(padding + 2 * own.range.size(), block.on_device());
        own.origin = own.memory.get() + padding - 2 * own.range.begin;
        own.held = {{own.range.begin, block.shadow ? Floats(0) : own.type}, {own.range.end, 0}};
        hold(block, own, own.range, own.type);
        return &own;
    }

    void hold(Block& block, Widened& own, Range range, Floats type) {
        range = range & own.range;
        if (range.empty()) return;
        const auto split = [&](Size at) { return own.held.emplace(at, std::prev(own.held.upper_bound(at))->second); };
        const auto first = split(range.begin).first, last = split(range.end).first;
        for (auto piece = first; piece != last; ++piece) {
            const auto [start, present] = *piece;
            if (present == type) continue;
            char *const floats = own.origin + 2 * start, *const narrow = native(block) + start;
            const Size count = (std::next(piece)->first - start) / 2;
            if (present) convert(floats, narrow, count, present, false, block.on_device());
            if (type) convert(floats, narrow, count, type, true, block.on_device());
        }
        first->second = type;
        own.held.erase(std::next(first), last);
        if (range.end < own.range.end && last->second == type) own.held.erase(last);
        if (first != own.held.begin() && std::prev(first)->second == type) own.held.erase(first);
    }

    void convert(char* floats, char* narrow, Size count, Floats type, bool widens, bool on_device) {
        if (on_device) return backend.convert(floats, narrow, count, type, widens);
        for (Size at = 0; at < count; ++at) {
            float* const wide = reinterpret_cast<float*>(floats) + at;
            type == F16 ? widen_or_round(wide, reinterpret_cast<half*>(narrow) + at, widens)
                        : widen_or_round(wide, reinterpret_cast<bfloat16*>(narrow) + at, widens);
        }
    }

    Backend& backend;
    Memory& memory;
    std::map<const Block*, Widened> widened;
};

}  // namespace rg::host_ad
