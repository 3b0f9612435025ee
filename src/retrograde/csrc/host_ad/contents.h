// Which bytes of an allocation have a derivative, and as which type. The pointer that a kernel takes cannot say.
#pragma once

#include "backend.h"

namespace rg::host_ad {

constexpr Floats BITS = 64;  // integers that were made from the bits of such floats: they cannot be differentiated

class Contents {
public:
    // `is_exact` is false where all that is known of a write is where it starts.
    void set(Range range, Floats types, bool is_exact = true) {
        if (range.empty() || (!types && pieces.empty())) return;
        const Piece piece{types, is_exact || !types};
        if (!is_exact) return void(pieces[range.begin] = piece);
        const auto following = pieces.upper_bound(range.begin);
        if (at(range.begin) == piece && (following == pieces.end() || following->first >= range.end)) return;
        const Piece before = at(range.begin - 1), after = at(range.end);
        pieces.erase(pieces.lower_bound(range.begin), pieces.upper_bound(range.end));
        if (!(before == piece)) pieces[range.begin] = piece;
        if (!(after == piece)) pieces[range.end] = after;
    }

    // Integers that are written at `offset` end an array whose length was not known.
    void end_at(Size offset) {
        if (!at(offset).is_exact && !pieces.count(offset)) pieces[offset] = {};
    }

    void copy(Size to, const Contents& source, Range from) {
        std::vector<std::pair<Size, Piece>> copied{{from.begin, source.at(from.begin)}};
        copied.insert(copied.end(), source.pieces.upper_bound(from.begin), source.pieces.lower_bound(from.end));
        for (size_t each = 0; each < copied.size(); ++each) {
            const Size end = each + 1 < copied.size() ? copied[each + 1].first : from.end;
            set(Range{copied[each].first, end} + (to - from.begin), copied[each].second.types);
        }
    }

    Floats within(Range range) const {
        Floats types = at(range.begin).types;
        for (auto next = pieces.upper_bound(range.begin); next != pieces.end() && next->first < range.end; ++next)
            types |= next->second.types;
        return types;
    }

private:
    struct Piece {
        Floats types = 0;
        bool is_exact = true;

        bool operator==(Piece other) const { return types == other.types && is_exact == other.is_exact; }
    };

    Piece at(Size offset) const {
        const auto after = pieces.upper_bound(offset);
        return after == pieces.begin() ? Piece{} : std::prev(after)->second;
    }

    std::map<Size, Piece> pieces;  // each runs from its offset to the next
};

}  // namespace rg::host_ad
