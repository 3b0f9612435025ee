// Ranges of bytes, and the interval arithmetic that finds which ones a launch may touch.
#pragma once

namespace rg::host_ad {

using Size = long long;

constexpr Size FAR = 1ll << 60;  // stands for no bound

struct Range {
    Size begin, end;

    Size size() const { return end - begin; }
    bool empty() const { return end <= begin; }
    bool meets(Range other) const { return !(*this & other).empty(); }
    Range operator+(Size shift) const { return {begin + shift, end + shift}; }
    Range operator&(Range other) const {
        return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
    }
    Range operator|(Range other) const {
        if (empty() || other.empty()) return empty() ? other : *this;
        return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
    }
};

// The integers from `low` to `high`, or none. Doubles hold every index exactly, and do not overflow.
struct Interval {
    double low, high;

    bool empty() const { return high < low; }
    bool within(double least, double most) const { return empty() || (least <= low && high <= most); }
};

constexpr Interval NOTHING{1, 0}, ANYTHING{-4.0 * FAR, 4.0 * FAR};

namespace intervals {

inline double least(double a, double b) { return a < b ? a : b; }
inline double most(double a, double b) { return a < b ? b : a; }
inline Interval unless_empty(Interval a, Interval b, Interval result) {
    return a.empty() || b.empty() ? NOTHING : result;
}
inline bool natural(Interval a, Interval b) { return a.low >= 0 && b.low >= 0; }

inline Interval exactly(double value) { return {value, value}; }
inline Interval below(Interval count) { return count.empty() ? NOTHING : Interval{0, count.high - 1}; }
inline Interval either(Interval a, Interval b) {
    return a.empty() ? b : b.empty() ? a : Interval{least(a.low, b.low), most(a.high, b.high)};
}
inline Interval add(Interval a, Interval b) { return unless_empty(a, b, {a.low + b.low, a.high + b.high}); }
inline Interval sub(Interval a, Interval b) { return unless_empty(a, b, {a.low - b.high, a.high - b.low}); }
inline Interval mul(Interval a, Interval b) {
    const Interval corners = either(either(exactly(a.low * b.low), exactly(a.low * b.high)),
                                    either(exactly(a.high * b.low), exactly(a.high * b.high)));
    return unless_empty(a, b, corners);
}
inline Interval div(Interval a, Interval b) {
    if (!a.within(0, 0x1p52) || !b.within(1, 0x1p52)) return ANYTHING;
    return a.empty() || b.empty() ? NOTHING
                                  : Interval{double(Size(a.low) / Size(b.high)), double(Size(a.high) / Size(b.low))};
}
inline Interval rem(Interval a, Interval b) {
    return unless_empty(
        a, b, b.low < 0 ? ANYTHING : Interval{a.low < 0 ? 1 - b.high : 0, least(most(a.high, 0), b.high - 1)});
}
inline Interval mask(Interval a, Interval b) {
    return unless_empty(a, b,
                        natural(a, b) ? Interval{0, least(a.high, b.high)}
                        : b.low >= 0  ? Interval{0, b.high}
                                      : ANYTHING);
}
inline Interval min(Interval a, Interval b) { return unless_empty(a, b, {least(a.low, b.low), least(a.high, b.high)}); }
inline Interval max(Interval a, Interval b) { return unless_empty(a, b, {most(a.low, b.low), most(a.high, b.high)}); }
inline Interval trips(Interval start, Interval stop, Interval step) {
    return either(exactly(0), div(max(add(sub(stop, start), sub(step, exactly(1))), exactly(0)), step));
}

// `a`, given that it is at most or at least some member of `bound`, moved by `gap`.
inline Interval at_most(Interval a, Interval bound, int gap) {
    return unless_empty(a, bound, {a.low, least(a.high, bound.high - gap)});
}
inline Interval at_least(Interval a, Interval bound, int gap) {
    return unless_empty(a, bound, {most(a.low, bound.low + gap), a.high});
}

// A result that does not fit its type has wrapped, and may be any value of it.
inline Interval wrapped(Interval a, double lowest, double highest) {
    const bool is_exact = a.within(most(lowest, -0x1p52), least(highest, 0x1p52));
    return is_exact ? a : Interval{lowest, highest};
}

inline Range bytes(Interval index, Size size) {
    if (index.empty()) return {0, 0};
    return {Size(most(least(index.low * size, FAR), -FAR)), Size(most(least((index.high + 1) * size, FAR), -FAR))};
}

}  // namespace intervals
}  // namespace rg::host_ad
