// The past contents of device memory, for the backward pass.
//
// At first a value is kept when it is about to be lost and a gradient will read it. Once those take a share of the
// limit, only checkpoints are kept, spaced ever more widely, and the backward pass repeats the steps between them.
#pragma once

#include "memory.h"

namespace rg::host_ad {

// What a block holds from one write to the next.
struct Version {
    Block* block;
    Size producer = -1, last_use = -1;  // steps; -1 if before the first checkpoint
    bool defined = true;
    bool pinned = false;     // it cannot be made again
    Range wanted = {0, 0};   // by gradients
    char* origin = nullptr;  // where its offset 0 is, if it is held
    Owned memory;            // empty while the block itself holds it
    Size bytes = 0;
};

// One block's part in a step.
struct Use {
    Block* block;
    Range written = {0, 0}, wanted = {0, 0};
    bool is_read = false, is_replaced = false;  // the second: none of it stays as it was
    Version *before = nullptr, *after = nullptr;
    bool had_contents = false;
};

// A launch, copy or fill that changes device memory.
struct Step {
    std::vector<Use> uses;
    std::function<void(char* const* origins)> run;  // takes where each of `uses` is. Empty if it cannot be repeated
};

class History {
public:
    History(Backend& backend, Options options, Statistics& statistics)
        : backend(backend), options(options), statistics(statistics) {}

    bool has_checkpoints() const { return !cuts.empty(); }
    Size now() const { return Size(steps.size()); }

    void begin(Block& block, bool defined) { (block.version = fresh(block, -1))->defined = defined; }

    // Call before the step runs. Fills in the versions of `uses`.
    void record(std::vector<Use>& uses, decltype(Step::run) run) {
        Size lost = 0;
        for (Use& use : uses) {
            Version& version = *(use.before = use.block->version);
            version.defined |= use.is_read || !use.wanted.empty();
            if ((version.wanted | use.wanted).meets(use.written)) lost += (version.wanted | use.wanted).size();
        }
        if (!has_checkpoints() && lost && !may_keep(lost)) start_checkpoints();
        for (Use& use : uses) use.before->wanted = use.before->wanted | use.wanted;
        has_checkpoints() ? record_step(uses, std::move(run)) : keep_wanted(uses);
    }

    // The block is being freed.
    void end(Block& block) {
        Version& version = *block.version;
        if (!has_checkpoints() && !version.wanted.empty() && !may_keep(block.size)) start_checkpoints();
        if (has_checkpoints() ? room_to_hold(version) : !version.wanted.empty()) {
            if (!block.memory) return;  // the caller's, which outlives the run
            count(version.bytes = block.size);
            version.memory = std::move(block.memory);
            held.insert(&version);
        } else {
            version.origin = nullptr;
        }
    }

    // Makes sure, before any adjoint changes, that the backward pass has room to repeat steps.
    void turn() {
        if (!has_checkpoints()) return;
        forget_dead_versions();
        const Size state = working_set(0, now());
        while (used + state > limit() && thin()) {
        }
        require_room(state);
        free_checkpoints(std::max(state, Size(1)));
    }

    // Makes what the gradient of a step reads be held. Steps are asked for from last to first.
    void recall(Size step, const std::vector<Use>& uses) {
        for (; now() > std::max(step, Size(0)); steps.pop_back())
            for (Use& use : steps.back().uses)
                if (use.after) drop(*use.after);
        while (!cuts.empty() && cuts.back() > step) cuts.pop_back();
        const auto is_missing = [](const Use& use) { return !use.wanted.empty() && !use.before->origin; };
        while (std::any_of(uses.begin(), uses.end(), is_missing)) {
            drop_spare_versions();
            const Size from = cuts.back(), to = next_checkpoint(from, step);
            if (to == from) return repeat(from, step, true);
            cuts.push_back(to);
            repeat(from, to, false);
        }
    }

private:
    static constexpr Size LEAST_LIMIT = 256ll << 20, COPIES = 80, STATES = 8, TIGHT = 24;
    static constexpr size_t MOST_WEIGHED = 64;  // with more checkpoints, each stretch is repeated about once anyway

    static bool is_used(const Version* version) { return version && version->last_use >= 0; }

    Size limit() const {
        if (options.limit >= 0) return options.limit;
        return std::min(std::max({LEAST_LIMIT, COPIES * largest, STATES * largest_state}), options.available / 2);
    }

    bool may_keep(Size bytes) {
        largest = std::max(largest, bytes);
        if (options.limit < 0) return used + bytes <= std::max(limit() / 8, std::min(limit(), LEAST_LIMIT / 2));
        // What is kept now stays to the end, and under a tight limit each place for a checkpoint saves many steps.
        return used + bytes <= limit() / 4 && bytes <= limit() / TIGHT;
    }

    Version* fresh(Block& block, Size producer) {
        versions.push_back({&block, producer});
        versions.back().origin = block.base;
        return &versions.back();
    }

    void keep_wanted(std::vector<Use>& uses) {
        for (Use& use : uses) {
            if (use.before->wanted.meets(use.written)) {
                hold(*use.before, use.before->wanted, use.block->base);
                use.block->version = fresh(*use.block, -1);
            }
            use.block->version->defined |= !use.written.empty();
        }
    }

    void start_checkpoints() {
        cuts.push_back(0);
        for (Version& version : versions) version.pinned = !version.wanted.empty();
    }

    void record_step(std::vector<Use>& uses, decltype(Step::run) run) {
        if (now() - cuts.back() >= spacing) cuts.push_back(now()), state_so_far = 0;
        for (Use& use : uses) {
            use.had_contents = use.before->defined;
            if (use.had_contents && (use.is_read || !use.is_replaced)) use.before->last_use = now();
        }
        for (Use& use : uses) {
            if (use.written.empty()) continue;
            if (room_to_hold(*use.before))
                hold(*use.before, use.block->whole(), use.block->base);
            else
                use.before->origin = nullptr;
            use.after = use.block->version = fresh(*use.block, now());
        }
        steps.push_back({uses, std::move(run)});
    }

    // Whether no step after the last checkpoint before its use can make it again.
    bool must_hold(const Version& version) const {
        if (version.pinned) return true;
        if (version.last_use < 0) return false;
        const auto cut = std::upper_bound(cuts.begin(), cuts.end(), version.producer);
        return (cut != cuts.end() && *cut <= version.last_use) || version.producer < 0 || !steps[version.producer].run;
    }

    // As `must_hold`, after dropping as many checkpoints as that takes.
    bool room_to_hold(const Version& version) {
        if (!must_hold(version)) return false;
        largest = std::max(largest, version.block->size);
        largest_state = std::max(largest_state, state_so_far += version.block->size);
        while (must_hold(version) && used + version.block->size > limit() / 8 * 7 && thin()) {
        }
        return must_hold(version);
    }

    bool thin() {
        if (cuts.size() == 1) return false;
        for (size_t at = 0; 2 * at < cuts.size(); ++at) cuts[at] = cuts[2 * at];
        cuts.resize((cuts.size() + 1) / 2);
        spacing *= 2;
        drop_spare_versions();
        return true;
    }

    // A write to a part of a block seemed to need the rest. It does not if nothing reads the result, as with a log.
    void forget_dead_versions() {
        for (Version& version : versions) version.last_use = -1;
        for (Size at = now(); at-- > 0;)
            for (Use& use : steps[at].uses) {
                const bool passes_on = !use.is_replaced && (!use.after || use.after->last_use >= 0);
                if (use.had_contents && (use.is_read || passes_on || !use.wanted.empty()))
                    use.before->last_use = std::max(use.before->last_use, at);
            }
        drop_spare_versions();
    }

    // The steps that Griewank's binomial schedule repeats, with this many checkpoints beside the one at their start.
    static double binomial_cost(double length, double checkpoints) {
        if (checkpoints < 1) return length * (length + 1) / 2;
        double cost = length, reach = 1;
        for (double repeats = 1; reach < length; ++repeats)
            cost += length - reach, reach *= (checkpoints + 1 + repeats) / repeats;
        return cost;
    }

    // The forward pass filled the room with checkpoints. Some of it saves more as room for the later stretches' own.
    void free_checkpoints(Size state) {
        const auto cost_without = [&](size_t left_out) {
            double room = double(limit() - used) / double(state) - 1 + (left_out < cuts.size()), cost = 0;
            for (Size at = Size(cuts.size()), end = now(); at-- > 0;)
                if (size_t(at) != left_out) cost += binomial_cost(double(end - cuts[at]), room++), end = cuts[at];
            return cost;
        };
        while (cuts.size() > 1 && cuts.size() <= MOST_WEIGHED) {
            size_t best = cuts.size();
            double least = cost_without(best);
            for (size_t at = 1; at < cuts.size(); ++at)
                if (const double cost = cost_without(at); cost < least) best = at, least = cost;
            if (best == cuts.size()) return;
            cuts.erase(cuts.begin() + best);
            drop_spare_versions();
        }
    }

    void drop_spare_versions() {
        for (Version* version : std::vector<Version*>(held.begin(), held.end()))
            if (!must_hold(*version)) drop(*version);
    }

    // The most bytes that repeating these steps holds at once, if it keeps nothing.
    Size working_set(Size from, Size to) const {
        Size most = 0, alive = 0;
        for (Size step = from; step < to; ++step) {
            const std::vector<Use>& uses = steps[step].uses;
            const bool runs = std::any_of(uses.begin(), uses.end(), [](const Use& use) { return is_used(use.after); });
            for (const Use& use : uses)
                if (use.after) alive += use.block->size;
            const auto passing = [&](const Version* version) {
                return version && version->producer >= from && std::max(version->last_use, version->producer) == step;
            };
            for (const Use& use : uses)
                if (use.after && passing(use.before) && is_used(use.before)) alive -= use.block->size;
            if (runs) most = std::max(most, alive);
            for (const Use& use : uses)
                if (passing(use.after ? use.after : use.before)) alive -= use.block->size;
        }
        return most;
    }

    // Where to put one on the way from `from` to `to`; `from` if all that gradients read in between fits.
    Size next_checkpoint(Size from, Size to) const {
        const Size state = std::max(working_set(from, to), Size(1)), room = limit() - used - state;
        Size fitting = to, wanted = 0;  // the steps from `fitting` on have room beside one more checkpoint
        Size stops = 0;
        for (Size step = to; step-- > from;) {
            const Size later = wanted;
            for (const Use& use : steps[step].uses)
                if (use.after && !use.after->origin && !use.after->wanted.empty()) wanted += use.block->size;
            stops += wanted > later;
            if (wanted + state <= room) fitting = step;
        }
        if (wanted <= room) return from;
        if (room < state) return std::max(from + 1, fitting);
        // Griewank's binomial schedule: c checkpoints, with the one at `from`, and r repeats reverse (c + r choose r)
        // steps. Those between two gradients that read something count as one.
        const double checkpoints = double(room / state + 1);
        double repeats = 0;
        for (double reach = 1; reach < double(stops); ++repeats) reach *= (checkpoints + repeats + 1) / (repeats + 1);
        const Size tail = Size(double(to - from) * std::min(0.5, checkpoints / (checkpoints + repeats)));
        return std::max(from + 1, std::min(fitting, to - tail));
    }

    void repeat(Size from, Size to, bool keeps_wanted) {
        std::vector<char*> origins;
        for (Size at = from; at < to; ++at) {
            const Step& step = steps[at];
            const auto is_spent = [&](const Version& version) {
                const bool stays = version.last_use > at || (keeps_wanted && !version.wanted.empty());
                return version.memory && !stays && !must_hold(version);
            };
            const auto is_due = [](const Use& use) { return is_used(use.after) && !use.after->origin; };
            if (step.run && std::any_of(step.uses.begin(), step.uses.end(), is_due)) {
                std::deque<Version> spare;  // results that are held already
                origins.clear();
                for (const Use& use : step.uses) {
                    Version* after =
                        use.after && use.after->origin ? &spare.emplace_back(Version{use.block}) : use.after;
                    if (after && is_spent(*use.before))
                        hand_over(*use.before, *after);
                    else if (after)
                        hold(*after, use.block->whole(), use.before->last_use == at ? use.before->origin : nullptr);
                    char* origin = (after ? after : use.before)->origin;
                    origins.push_back(origin ? origin : use.block->base);
                }
                step.run(origins.data());
                ++statistics.repeated;
                for (Version& version : spare) drop(version);
            }
            for (const Use& use : step.uses)
                for (Version* version : {use.before, use.after})
                    if (version && is_spent(*version)) drop(*version);
        }
    }

    void require_room(Size bytes) const {
        if (options.limit >= 0 && used + bytes > options.limit)
            throw Failure{"the backward pass needs at least " + std::to_string(used + bytes) +
                          " bytes for values that are overwritten or freed, but scratch_limit is " +
                          std::to_string(options.limit)};
    }

    void count(Size bytes) {
        require_room(bytes);
        used += bytes;
        for (; !spares.empty() && used + spare_bytes > statistics.most_kept; spares.erase(spares.begin()))
            spare_bytes -= spares.begin()->first;
        statistics.most_kept = std::max(statistics.most_kept, used);
    }

    // Gives `version` memory of its own for `range`, aligned as its block is, and fills it from `source`.
    void hold(Version& version, Range range, const char* source) {
        const Size padding = (version.block->misalignment() + range.begin) % 16, bytes = range.size() + padding;
        Owned memory;
        if (const auto spare = spares.find(bytes); spare != spares.end()) {
            memory = std::move(spare->second);
            spare_bytes -= bytes;
            spares.erase(spare);
        }
        count(version.bytes = bytes);
        version.memory = memory ? std::move(memory) : device_memory(backend, bytes);
        version.origin = version.memory.get() + padding - range.begin;
        held.insert(&version);
        if (source)
            backend.copy(version.origin + range.begin, source + range.begin, range.size(), Direction::within_device);
    }

    void hand_over(Version& from, Version& to) {
        to.memory = std::move(from.memory);
        to.bytes = from.bytes;
        to.origin = std::exchange(from.origin, nullptr);
        held.erase(&from);
        held.insert(&to);
    }

    void drop(Version& version) {
        if (!version.memory) return;
        used -= version.bytes;
        spare_bytes += version.bytes;
        spares.emplace(version.bytes, std::move(version.memory));
        version.origin = nullptr;
        held.erase(&version);
    }

    Backend& backend;
    const Options options;
    Statistics& statistics;
    std::deque<Version> versions;
    std::deque<Step> steps;  // since the first checkpoint
    std::vector<Size> cuts;  // the steps before which there is a checkpoint
    std::set<Version*> held;
    std::multimap<Size, Owned> spares;
    Size spacing = 4, used = 0, spare_bytes = 0;
    Size largest = 0, largest_state = 0, state_so_far = 0;
};

}  // namespace rg::host_ad
