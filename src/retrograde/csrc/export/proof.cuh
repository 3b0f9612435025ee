// Decides from a launch's numbers whether its threads keep to elements of their own, as a tuned variant assumes.
// It answers as retrograde's plan/guards.py does.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace rg::proof {

using Wide = __int128;
using Terms = std::map<int, Wide>;  // factors by variable
using Range = std::pair<Wide, Wide>;
using Extents = std::array<Wide, 6>;  // of a grid and a block, which may be a gather's own

// A sum of variables times numbers, and a constant.
struct Form {
    Terms terms;
    Wide constant = 0;
    bool huge = false;  // a factor has left 64 bits, so nothing is claimed

    Form(Wide constant = 0) : constant(constant) {}
    Wide factor(int variable) const { return terms.count(variable) ? terms.at(variable) : 0; }
    void set(int variable, Wide factor) { factor ? void(terms[variable] = factor) : void(terms.erase(variable)); }
};

// 0 to 5 are the block's and the thread's indices. The others count loops, or are quotients and remainders.
inline Form variable(int number) {
    Form form;
    form.terms[number] = 1;
    return form;
}

inline Wide magnitude(Wide x) { return x < 0 ? -x : x; }
inline Wide floor_divide(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline Wide gcd(Wide a, Wide b) { return b ? gcd(b, a % b) : magnitude(a); }

inline Form operator*(Form form, Wide scale) {
    const auto times = [&](Wide& x) {
        form.huge |= (magnitude(x) >> 63 && magnitude(scale) >> 63) || magnitude(x *= scale) >> 64;
        x = form.huge ? 0 : x;
    };
    times(form.constant);
    for (auto& term : form.terms) times(term.second);
    return form;
}

inline Form operator+(Form a, const Form& b) {
    for (const auto& term : b.terms) a.terms[term.first] += term.second;
    a.constant += b.constant;
    a.huge |= b.huge;
    return a;
}

inline Form operator-(const Form& a, const Form& b) { return a + b * -1; }
inline Form operator-(const Form& form) { return form * -1; }

// A sum that must stay within bounds, or the code that computes it wraps round.
struct Within {
    Form form;
    Wide lowest, highest;
};

template <class Integer>
Within fits(Form form) {
    const Wide count = Wide(1) << 8 * sizeof(Integer), lowest = std::is_signed_v<Integer> ? -count / 2 : 0;
    return {form, lowest, lowest + (std::is_same_v<Integer, bool> ? 1 : count - 1)};
}

// An inequality, under which `form` is at least zero; or a division of `form`, which defines two variables.
struct Step {
    Form form;
    std::vector<Within> provided;
    int quotient = 0;
    Form divisor = {};
};

// The elements that one access reaches.
struct Reach {
    Form element;
    std::vector<Within> provided;
    std::vector<Step> steps;  // outermost first
    std::vector<int> loops;
    std::set<std::pair<int, int>> arms;  // the branches around it, and which arm
};

// Of a delinearised index: its stride, its last value, and whether two values of it must not meet.
using Axis = std::tuple<Wide, Wide, bool>;

inline bool distinct(std::vector<Axis> axes) {
    std::sort(axes.begin(), axes.end());
    Wide span = 0;
    bool matters = false;
    for (const auto& [stride, last, must] : axes) {
        if (last <= 0) continue;
        matters |= must;
        if (matters && stride <= span) return false;
        span += stride * last;
    }
    return true;
}

// The variables under one access, with their ranges and inequalities.
struct Space {
    using Division = std::tuple<int, Terms, Wide, Wide>;  // its quotient, its dividend in two parts, its divisor

    std::map<int, Range> ranges;
    std::set<int> threads, fixed;
    std::set<std::pair<int, int>> arms;
    std::vector<Form> inequalities;
    std::vector<Division> divisions;
    Form index;
    bool known = true, empty = false;

    Space(const Reach& reach, const Extents& extents, bool per_block) : arms(reach.arms) {
        for (int at = 0; at < 6; ++at) {
            ranges[at] = {0, extents[at] - 1};
            if (extents[at] == 1) fixed.insert(at);
            if (at >= 3 || !per_block) threads.insert(at);
        }
        for (int loop : reach.loops) ranges[loop] = {0, 1ll << 31};
        for (const Step& step : reach.steps)
            if (step.quotient) divide(step);
            else if (defined(step.form) && holds(step.provided)) tighten(inequalities.emplace_back(reduced(step.form)));
        index = reduced(reach.element);
        known &= defined(index) && holds(reach.provided);
        for (const auto& range : ranges) empty |= range.second.first > range.second.second;
    }

    Form reduced(const Form& given) const {
        Form form = given;
        for (const auto& [variable, factor] : given.terms) form.set(variable, fixed.count(variable) ? 0 : factor);
        return form;
    }

    bool defined(const Form& form) const {
        return !form.huge &&
               std::all_of(form.terms.begin(), form.terms.end(), [&](auto& t) { return ranges.count(t.first); });
    }

    Range interval(const Form& form) const {
        Range sum = {form.constant, form.constant};
        for (const auto& [variable, factor] : form.terms) {
            const auto [low, high] = ranges.count(variable) ? ranges.at(variable) : Range{1, 1};
            sum.first += std::min(factor * low, factor * high);
            sum.second += std::max(factor * low, factor * high);
        }
        return sum;
    }

    bool holds(const std::vector<Within>& claims) const {
        return std::all_of(claims.begin(), claims.end(), [&](const Within& claim) {
            const Form form = reduced(claim.form);
            return defined(form) && at_least(form, claim.lowest) && at_least(-form, -claim.highest);
        });
    }

    // To take off a multiple of an inequality only lowers a sum, but may cancel the variables that it ties.
    bool at_least(Form form, Wide bound) const {
        Wide least = interval(form).first;
        for (Form inequality : inequalities) {
            if (least >= bound || inequality.terms.empty()) continue;
            Wide size = 0;
            for (const auto& term : inequality.terms) size = gcd(size, term.second);
            for (auto& term : inequality.terms) term.second /= size;
            inequality.constant = floor_divide(inequality.constant, size);  // as its variables are whole
            std::vector<Wide> ratios;
            for (const auto& term : inequality.terms)
                if (form.factor(term.first)) ratios.push_back(form.factor(term.first) / term.second);
            const Wide times = ratios.empty() ? 0 : *std::min_element(ratios.begin(), ratios.end());
            const Form rest = form - inequality * times;
            if (times > 0 && !rest.huge && interval(rest).first > least) form = rest, least = interval(rest).first;
        }
        return least >= bound;
    }

    template <class Test>
    void forget(Test test) {
        inequalities.erase(std::remove_if(inequalities.begin(), inequalities.end(), test), inequalities.end());
    }

    void tighten(const Form& inequality) {
        const Wide slack = interval(inequality).second;
        for (const auto& [variable, factor] : inequality.terms) {
            auto& [low, high] = ranges[variable];
            const Wide reach = floor_divide(slack, magnitude(factor));
            if (factor > 0) low = std::max(low, high - reach);
            else high = std::min(high, low + reach);
        }
    }

    void divide(const Step& step) {
        const Form dividend = reduced(step.form);
        const Wide divisor = step.divisor.constant;
        const auto [low, high] = interval(dividend);
        if (ranges.count(step.quotient)) {  // the same division, written another way
            known &= holds(step.provided);
        } else if (divisor > 0 && low >= 0 && defined(dividend) && holds(step.provided)) {
            ranges[step.quotient] = {low / divisor, high / divisor};
            ranges[step.quotient + 1] =
                dividend.terms.empty() ? Range{low % divisor, low % divisor} : Range{0, divisor - 1};
            divisions.push_back({step.quotient, dividend.terms, dividend.constant, divisor});
        }
    }

    // Makes one variable of a sum of several, where the index and `forms` only ever use them as that sum.
    bool merge(Terms group, int into, std::vector<Form*> forms) {
        Wide size = 0;
        for (const auto& term : group) size = gcd(size, term.second);
        Form unit;
        std::vector<Axis> axes;
        for (const auto& [variable, factor] : group) {
            if (!ranges.count(variable)) return false;
            unit.terms[variable] = factor / size;
            axes.push_back({magnitude(factor / size), ranges[variable].second - ranges[variable].first, true});
        }
        const auto times = [&](const Form& form) {
            return form.factor(group.begin()->first) / unit.terms.begin()->second;
        };
        const auto multiple = [&](const Form& form) {
            return std::all_of(unit.terms.begin(), unit.terms.end(),
                               [&](auto& t) { return form.factor(t.first) == times(form) * t.second; });
        };
        forms.push_back(&index);
        if (!std::all_of(forms.begin(), forms.end(), [&](Form* form) { return multiple(*form); }) || !distinct(axes))
            return false;
        forget([&](const Form& inequality) { return !multiple(inequality); });
        for (Form& inequality : inequalities) forms.push_back(&inequality);
        for (Form* form : forms) {
            form->set(into, times(*form));
            for (const auto& term : group) form->set(term.first, 0);
        }
        ranges[into] = interval(unit);
        for (const auto& term : group) {
            if (threads.count(term.first)) threads.insert(into);
            ranges.erase(term.first);
        }
        settle();
        return true;
    }

    // Inequalities on one variable become its range.
    void settle() {
        for (const Form& inequality : inequalities)
            if (inequality.terms.size() == 1) tighten(inequality);
        forget([&](const Form& inequality) { return interval(inequality).first >= 0; });
    }

    // Changes variables until they are independent axes. Says whether it could.
    bool untangle() {
        settle();
        const int count = int(divisions.size());
        std::vector<Form> dividends(count);
        for (int at = 0; at < count; ++at)
            std::tie(std::ignore, dividends[at].terms, dividends[at].constant, std::ignore) = divisions[at];
        for (int at = 0; at < count; ++at) {
            const int quotient = std::get<0>(divisions[at]), merged = -2 - at;
            const Wide divisor = std::get<3>(divisions[at]);
            const Form& dividend = dividends[at];
            if (dividend.terms.empty()) continue;
            std::vector<Form*> forms;
            for (int later = count - 1; later >= at; --later) forms.push_back(&dividends[later]);
            if (!merge(dividend.terms, merged, forms) || dividend.factor(merged) != 1) return false;
            auto& [first, last] = ranges[quotient];
            first = std::max(first, floor_divide(ranges[merged].first + dividend.constant, divisor));
            last = std::min(last, floor_divide(ranges[merged].second + dividend.constant, divisor));
            ranges.erase(merged);
            if (threads.count(merged)) threads.insert({quotient, quotient + 1});
            forms.back() = &index;
            for (Form& inequality : inequalities) forms.push_back(&inequality);
            for (Form* form : forms) {
                const Wide factor = form->factor(merged);
                form->set(merged, 0);
                form->set(quotient, form->factor(quotient) + factor * divisor);
                form->set(quotient + 1, form->factor(quotient + 1) + factor);
                form->constant -= factor * dividend.constant;
            }
            settle();
        }
        while (!inequalities.empty()) {
            const auto inequality = std::min_element(inequalities.begin(), inequalities.end(),
                                                     [](auto& a, auto& b) { return a.terms.size() < b.terms.size(); });
            const int into = std::min(-1 - count, ranges.empty() ? 0 : ranges.begin()->first) - 1;
            if (inequality->terms.size() < 2 || !merge(inequality->terms, into, {})) inequalities.erase(inequality);
        }
        return true;
    }

    // Keeps what both agree on.
    void weaken(const Space& other) {
        std::map<Terms, Wide> weakest;
        for (const Form& inequality : other.inequalities) weakest[inequality.terms] = inequality.constant;
        forget([&](const Form& own) { return !weakest.count(own.terms); });
        for (Form& own : inequalities) own.constant = std::max(own.constant, weakest[own.terms]);
        for (const auto& [variable, range] : other.ranges) {
            Range& own = ranges.emplace(variable, range).first->second;
            own = {std::min(own.first, range.first), std::max(own.second, range.second)};
        }
    }

    bool excludes(const Space& other) const {
        return std::any_of(arms.begin(), arms.end(),
                           [&](auto& arm) { return other.arms.count({arm.first, 1 - arm.second}); });
    }
};

// Each element is reached by: one thread; one iteration of one thread; one execution of one access. Or no address
// wraps round.
enum Claim { OWNED, IN_STEP, ONCE, PLAIN };

// Finds the first and last element of accesses that differ only by constants, if they keep apart as `claim` says.
inline bool span_of(Claim claim, std::vector<Space>& spaces, Range& span) {
    Space& joint = spaces[0];
    Wide lowest = joint.index.constant, highest = lowest, stride = 0;
    for (size_t at = 1; at < spaces.size(); ++at) {
        const Wide offset = spaces[at].index.constant;
        for (size_t rival = 0; claim == ONCE && rival < at; ++rival)
            if (spaces[rival].index.constant == offset && !spaces[at].excludes(spaces[rival])) return false;
        lowest = std::min(lowest, offset), highest = std::max(highest, offset);
        stride = gcd(stride, offset - joint.index.constant);
        joint.weaken(spaces[at]);
    }
    joint.index.constant = 0;
    if (!joint.untangle()) return false;
    stride = stride ? stride : 1;
    std::vector<Axis> axes = {{stride, (highest - lowest) / stride, claim != OWNED}};
    for (const auto& [variable, range] : joint.ranges)
        axes.push_back({magnitude(joint.index.factor(variable)), range.second - range.first,
                          claim != OWNED || joint.threads.count(variable)});
    span = joint.interval(joint.index);
    span = {span.first + lowest, span.second + highest};
    return distinct(axes);
}

inline bool prove(Claim claim, const Extents& extents, bool per_block, const std::vector<Reach>& reaches) {
    std::map<std::pair<Terms, std::vector<Space::Division>>, std::vector<Space>> alike;
    for (const Reach& reach : reaches) {
        const Space space(reach, extents, per_block);
        if (!space.known) return false;
        if (!space.empty && claim != PLAIN) alike[{space.index.terms, space.divisions}].push_back(space);
    }
    std::vector<Range> spans;
    for (auto& group : alike)
        if (!span_of(claim, group.second, spans.emplace_back())) return false;
    std::sort(spans.begin(), spans.end());
    for (size_t at = 1; at < spans.size(); ++at)
        if (spans[at - 1].second >= spans[at].first) return false;
    return true;
}

// What `decide` says of a launch with these numbers. Each thread remembers its last few answers.
template <class Decide>
bool remembered(const std::vector<Wide>& numbers, Decide decide) {
    static thread_local std::map<std::vector<Wide>, bool> answers;
    if (const auto found = answers.find(numbers); found != answers.end()) return found->second;
    if (answers.size() >= 256) answers.clear();
    return answers[numbers] = decide();
}

}  // namespace rg::proof
