// Checking mode: finds races, bad accesses and divergent barriers in one run of a launch, on one core.
//
// An access is ordered before another if the same thread makes both, if a block barrier lies between them, or if a
// chain of warp operations leads from one lane to the other. Two accesses to the same bytes that are not ordered
// race, unless both read, both are atomic, or both store the same value.
#include <string.h>

#include <map>
#include <unordered_map>
#include <vector>

#include "context.h"

using namespace rg;

namespace {

// These three are read by runtime/cpu/checking.py.
enum Problem { NONE, RACE, OUT_OF_BOUNDS, NULL_POINTER, DIVERGENT_BARRIER, DEADLOCK };

struct Party {
    long long block, thread, site, mode;
};

struct Report {
    long long problem;
    Party party, other;
    long long offset, size, extent;  // of the access, and of its array, in bytes
};

// An access to some bytes of one aligned 4-byte word.
struct Record {
    unsigned block;  // numbered in the order of running
    unsigned epoch;  // how many barriers the launch had passed
    unsigned clock;  // how many warp operations its thread had passed
    unsigned value;  // the word after a store
    int site;
    unsigned short thread;
    unsigned char mode, bytes;
};

using History = std::vector<Record>;

constexpr Address PAGE_WORDS = 256;

class RaceChecker final : public Observer {
    Report& report;
    std::map<Address, Address> arrays;  // the size of each, by its start
    std::unordered_map<Address, std::vector<History>> pages;
    std::vector<long long> blocks;  // the index of each, in the order of running
    Extent static_shared = {}, dynamic_shared = {}, stacks = {};
    unsigned thread = 0, thread_count = 0, epoch = 0;
    unsigned clocks[1024][32];  // for each thread, the clock of each lane of its warp when it last heard from it
    int waits[1024];  // the site of each thread's last collective
    Party first_at_barrier = {0, -1, 0, 0};
    struct { Address address, start; unsigned size; int site; } store = {};  // its value is not there yet
    alignas(256) unsigned char nowhere[256];

public:
    RaceChecker(Report& report, const Extent* extents, int count) : report(report) {
        for (const Extent* extent = extents; extent < extents + count; ++extent)
            if (extent->size > arrays[extent->start]) arrays[extent->start] = extent->size;
    }

    void declare(Extent array) override { arrays[array.start] = array.size; }

    void* access(Address address, unsigned size, Address base, int mode, int site) override {
        finish_store();
        const Extent array = array_at(base);
        if (!array.holds(address) || !array.holds(address + size - 1)) {
            found({base ? OUT_OF_BOUNDS : NULL_POINTER, party(site, mode), {}, (long long)(address - array.start), size,
                   (long long)array.size});
            return memset(nowhere, 0, sizeof nowhere);
        }
        if (!stacks.holds(address) && !report.problem) {
            if (mode & (READ | ATOMIC)) visit(address, size, array.start, mode & ATOMIC ? ATOMIC : READ, site);
            if (mode & WRITE && !(mode & ATOMIC)) store = {address, array.start, size, site};
        }
        return reinterpret_cast<void*>(address);
    }

    void begin_block(const ThreadContext& context, Extent fixed, Extent dynamic, Extent all_stacks) override {
        const uint3 at = context.block, grid = context.grid_dim, block = context.block_dim;
        blocks.push_back(at.x + grid.x * (at.y + (long long)grid.y * at.z));
        static_shared = fixed, dynamic_shared = dynamic, stacks = all_stacks;
        thread_count = block.x * block.y * block.z;
        declare(dynamic);
        memset(clocks, 0, thread_count * sizeof *clocks);
        pass_barrier();
    }

    void resume(unsigned index) override { thread = index; }
    void suspend() override { finish_store(); }

    void wait(Collective kind, int site) override {
        finish_store();
        waits[thread] = site;
        if (kind != Collective::barrier) return;
        if (first_at_barrier.thread < 0) first_at_barrier = party(site, 0);
        if (first_at_barrier.site != site) found({DIVERGENT_BARRIER, party(site, 0), first_at_barrier});
    }

    void pass_barrier() override {
        finish_store();
        ++epoch;
        first_at_barrier.thread = -1;
    }

    void pass_warp(unsigned warp, unsigned lanes) override {
        finish_store();
        unsigned joined[32] = {};
        for (unsigned rest = lanes; rest; rest &= rest - 1) {
            unsigned* own = clocks[32 * warp + __builtin_ctz(rest)];
            ++own[__builtin_ctz(rest)];
            for (int lane = 0; lane < 32; ++lane) joined[lane] = own[lane] > joined[lane] ? own[lane] : joined[lane];
        }
        for (unsigned rest = lanes; rest; rest &= rest - 1)
            memcpy(clocks[32 * warp + __builtin_ctz(rest)], joined, sizeof joined);
    }

    void deadlock(unsigned stuck, unsigned other) override {
        found({DEADLOCK, {blocks.back(), stuck, waits[stuck], 0}, {blocks.back(), other, waits[other], 0}});
    }

private:
    Party party(int site, int mode) const { return {blocks.back(), thread, site, mode}; }

    void found(const Report& problem) {
        if (!report.problem) report = problem;
    }

    // The array that starts at `base`, or else the one that it points into.
    Extent array_at(Address base) const {
        auto entry = arrays.upper_bound(base);
        if (entry == arrays.begin()) return {base, 0};
        const Extent array = {(--entry)->first, entry->second};
        return array.holds(base) ? array : Extent{base, 0};
    }

    void finish_store() {
        if (store.size) visit(store.address, store.size, store.start, WRITE, store.site);
        store.size = 0;
    }

    void visit(Address address, unsigned size, Address array_start, int mode, int site) {
        const bool shared = static_shared.holds(address) || dynamic_shared.holds(address);
        for (Address word = address / 4; word * 4 < address + size; ++word) {
            Record record = {unsigned(blocks.size() - 1), epoch, clocks[thread][thread % 32], 0, site,
                             (unsigned short)thread, (unsigned char)mode, 0};
            for (int byte = 0; byte < 4; ++byte) record.bytes |= Extent{address, size}.holds(word * 4 + byte) << byte;
            if (mode == WRITE) memcpy(&record.value, reinterpret_cast<void*>(word * 4), 4);
            std::vector<History>& page = pages[word / PAGE_WORDS];
            if (page.empty()) page.resize(PAGE_WORDS);
            History& history = page[word % PAGE_WORDS];
            if (shared && !history.empty() && history[0].block != record.block) history.clear();
            if (const Record* rival = add(history, record))
                found({RACE, party(site, mode), {blocks[rival->block], rival->thread, rival->site, rival->mode},
                       (long long)(address - array_start), size});
        }
    }

    bool precedes(const Record& old, const Record& now) const {
        if (old.block != now.block) return false;
        return old.epoch != now.epoch || old.thread == now.thread ||
               (old.thread / 32 == now.thread / 32 && old.clock < clocks[now.thread][old.thread % 32]);
    }

    static bool agree(const Record& old, const Record& now) {
        for (int byte = 0; byte < 4; ++byte)
            if ((old.bytes & now.bytes) >> byte & 1 && (old.value ^ now.value) >> 8 * byte & 0xff) return false;
        return true;
    }

    // Adds `now` to a word's history, or gives the record that it races with.
    const Record* add(History& history, const Record& now) {
        // Reading what this thread has just stored is safe if that store was: all its rivals stored the same.
        for (const Record& old : history)
            if (now.mode == READ && old.mode == WRITE && old.epoch == now.epoch && old.thread == now.thread &&
                old.clock == now.clock && !(now.bytes & ~old.bytes))
                return nullptr;
        for (const Record& old : history) {
            const bool harmless = old.mode == now.mode && (now.mode != WRITE || agree(old, now));
            if (old.bytes & now.bytes && !harmless && !precedes(old, now)) return &old;
        }
        // Keep the history short. One record from an earlier block, or two from different warps in this epoch, race
        // with any later access that `now` would race with.
        unsigned kept = 0, first_warp = ~0u;
        bool covered = false;
        for (const Record& old : history) {
            if (old.mode == now.mode && old.bytes == now.bytes) {
                if (covered || precedes(old, now)) continue;
                if (first_warp == ~0u) first_warp = old.thread / 32;
                covered = old.block != now.block || old.thread / 32u != first_warp;
            }
            history[kept++] = old;
        }
        history.resize(kept);
        history.push_back(now);
        return nullptr;
    }
};

}  // namespace

extern "C" __attribute__((visibility("default")))
Observer* rg_checker_new(Report* report, const Extent* extents, int count) {
    return new RaceChecker(*report, extents, count);
}

extern "C" __attribute__((visibility("default"))) void rg_checker_delete(Observer* checker) {
    delete static_cast<RaceChecker*>(checker);
}
