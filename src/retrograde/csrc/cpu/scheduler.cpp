// Runs a kernel's blocks on the CPU's cores. It is compiled once, and serves every kernel.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __linux__
#include <link.h>
#endif

#include "context.h"
#include "faults.h"
#include "fibre.h"
#include "interrupts.h"

using namespace rg;

namespace {

// As runtime/cpu/backend.py packs it.
struct PackedLaunch {
    const KernelExports* kernel;
    const void* arguments;
    Observer* observer;
    uint3 grid, block;
    unsigned shared_bytes, cores;
    unsigned order;  // 0 forward, 1 reversed, else the seed of a shuffle
    bool fibres;
    bool interruptible;  // by Ctrl-C
    char failure[256];
};

constexpr unsigned MOST_THREADS = 1024, MOST_SHARED = 256 << 10;
// A GPU's 512 KiB of locals, and room for library calls. The odd size spreads the stacks over the cache's sets.
constexpr unsigned long STACK_BYTES = (640 << 10) + 4096 + 320;

enum class State : unsigned char { ready, at_barrier, in_warp, converging, exited };

// One core's memory. Only the pages that are touched exist, and it is kept for later launches.
struct Arena {
    Arena* next;
    State states[MOST_THREADS];
    unsigned short order[MOST_THREADS];
    unsigned live[MOST_THREADS / 32], waiting[MOST_THREADS / 32];  // of each warp, as masks of lanes
    struct { Fibre fibre; Arrival* arrival; uint3 index; } threads[MOST_THREADS];
    alignas(256) unsigned char shared[MOST_SHARED];
    alignas(256) char stacks[MOST_THREADS][STACK_BYTES];
};

Arena* spare_arenas;

Arena* take_arena() {
    pthread_mutex_lock(&faults::lock);
    Arena* arena = spare_arenas;
    if (arena) spare_arenas = arena->next;
    pthread_mutex_unlock(&faults::lock);
    if (arena) return arena;
    void* memory = mmap(nullptr, sizeof(Arena), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_NOHUGEPAGE
    madvise(memory, sizeof(Arena), MADV_NOHUGEPAGE);
#endif
    return static_cast<Arena*>(memory);
}

void return_arena(Arena* arena) {
    pthread_mutex_lock(&faults::lock);
    arena->next = spare_arenas;
    spare_arenas = arena;
    pthread_mutex_unlock(&faults::lock);
}

// The kernel's __shared__ arrays are its library's thread-local storage, which also holds its context.
Extent static_shared_memory(const ThreadContext* context) {
    Extent found = {Address(context), 0};
#ifdef __linux__
    dl_iterate_phdr([](dl_phdr_info* library, size_t, void* result) {
        Extent& found = *static_cast<Extent*>(result);
        for (int i = 0; i < library->dlpi_phnum && library->dlpi_tls_data; ++i) {
            const Extent storage = {Address(library->dlpi_tls_data), library->dlpi_phdr[i].p_memsz};
            if (library->dlpi_phdr[i].p_type == PT_TLS && storage.holds(found.start)) return found = storage, 1;
        }
        return 0;
    }, &found);
#endif
    return found;
}

// The `at`th of `count` things in the launch's order. Multiplying by a large prime permutes them.
Bits in_order(Bits at, Bits count, unsigned order) {
    return order == 0 ? at : order == 1 ? count - 1 - at : (at * 2654435761u + order * 40503u) % count;
}

struct Helper {
    pthread_t thread;
    Helper* next;
};

// A launch in progress. It lives on the heap, as a helper that is late may start after the launch has returned.
struct Job {
    PackedLaunch& launch;
    Bits blocks, next_block = 0;
    bool failed = false, closed = false;
    unsigned workers = 0, owners = 1;
    Helper* busy_helpers = nullptr;
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t idle = PTHREAD_COND_INITIALIZER;

    void release() {
        if (__atomic_sub_fetch(&owners, 1, __ATOMIC_ACQ_REL) == 0) delete this;
    }
};

class Worker final : public Scheduler {
    Job& job;
    PackedLaunch& launch;
    Observer* const observer;
    ThreadContext& context;
    Arena& arena;
    const unsigned thread_count;
    Extent static_shared = {};
    Fibre home;
    jmp_buf escape;
    unsigned turn = 0, current = 0, live_count = 0, arrived = 0, votes = 0, passed_votes = 0;
    Bits random;

public:
    Worker(Job& job, Arena& arena)
        : job(job), launch(job.launch), observer(launch.observer), context(*launch.kernel->context()), arena(arena),
          thread_count(launch.block.x * launch.block.y * launch.block.z), random(launch.order) {
        interruptible = launch.interruptible;
    }

    void run() {
        if (launch.fibres) {
            static_shared = static_shared_memory(&context);
            for (unsigned i = 0; i < thread_count; ++i) {
                arena.threads[i].index = unflatten(i, launch.block);
                arena.order[i] = launch.order == 1 ? thread_count - 1 - i : i;
            }
        }
        if (!_setjmp(escape)) {
            pthread_setspecific(faults::running, this);
            if (interrupts::pending) interrupt();
            while (!__atomic_load_n(&job.failed, __ATOMIC_RELAXED)) {
                const Bits at = __atomic_fetch_add(&job.next_block, 1, __ATOMIC_RELAXED);
                if (at >= job.blocks) break;
                run_block(unflatten(in_order(at, job.blocks, launch.order), launch.grid));
            }
        }
        pthread_setspecific(faults::running, nullptr);
    }

    void attend(Arrival& arrival) override {
        const Outside outside(this);
        if (!launch.fibres) fail("it has a barrier or a warp operation, but was not compiled as cooperative");
        if (observer) observer->wait(arrival.kind, context.site);
        arena.threads[current].arrival = &arrival;
        if (arrival.kind == Collective::barrier) {
            arena.states[current] = State::at_barrier;
            ++arrived, votes += arrival.value;
            release_barrier();
        } else if (arrival.kind == Collective::converge) {
            arena.states[current] = State::converging;
        } else {
            arrival.mask |= 1u << current % 32;
            arena.states[current] = State::in_warp;
            arena.waiting[current / 32] |= 1u << current % 32;
            release_warp(current / 32, arrival.mask);
        }
        const int site = context.site;  // a helper may make several collectives at one
        hand_over();
        context.site = site;
        if (arrival.kind == Collective::barrier) arrival.result = passed_votes;
    }

    void pause() override {
        const Outside outside(this);
        if (launch.fibres) hand_over();
    }

    [[noreturn]] void fail(const char* message) override {
        in_kernel = false;
        if (!__atomic_exchange_n(&job.failed, true, __ATOMIC_SEQ_CST)) {
            const uint3 t = context.thread, b = context.block;
            snprintf(launch.failure, sizeof launch.failure, "in thread (%u, %u, %u) of block (%u, %u, %u): %s",
                     t.x, t.y, t.z, b.x, b.y, b.z, message);
        }
        _longjmp(escape, 1);
    }

private:
    static uint3 unflatten(Bits at, uint3 size) {
        return {unsigned(at % size.x), unsigned(at / size.x % size.y), unsigned(at / size.x / size.y)};
    }

    void hand_over() {
        if (observer) observer->suspend();
        Fibre& own = arena.threads[current].fibre;
        own.switch_to(choose_next() ? arena.threads[current].fibre : home);
    }

    void run_kernel() {
        enter_kernel();
        launch.kernel->run(launch.arguments);
        in_kernel = false;
    }

    void run_block(uint3 index) {
        if (launch.fibres) {  // whatever reads shared memory before it is written gets NaNs
            memset(reinterpret_cast<void*>(static_shared.start), 0xff, static_shared.size);
            memset(arena.shared, 0xff, launch.shared_bytes);
        }
        context = {{}, index, launch.block, launch.grid, arena.shared, this, observer, -1, launch.order != 0};
        if (!launch.fibres) return run_kernel();
        if (observer)
            observer->begin_block(context, static_shared, {Address(arena.shared), launch.shared_bytes},
                                  {Address(arena.stacks), sizeof arena.stacks});
        for (unsigned i = 0; i < thread_count; ++i) {
            if (i % 32 == 0) arena.live[i / 32] = arena.waiting[i / 32] = 0;
            arena.live[i / 32] |= 1u << i % 32;
            arena.states[i] = State::ready;
            arena.threads[i].fibre.prepare(arena.stacks[i], STACK_BYTES, run_thread);
        }
        live_count = thread_count, arrived = votes = 0;
        while (live_count)
            if (!sweep() && !release_converging()) report_deadlock();
    }

    // Runs each thread that can run until it must wait.
    bool sweep() {
        for (unsigned i = thread_count; launch.order > 1 && i > 1; --i) {
            random = random * 6364136223846793005ull + 1442695040888963407ull;
            unsigned short &last = arena.order[i - 1], &other = arena.order[(random >> 33) % i], kept = last;
            last = other, other = kept;
        }
        turn = 0;
        if (!choose_next()) return false;
        home.switch_to(arena.threads[current].fibre);
        return true;
    }

    // Threads hand over to each other directly. They mostly wait at the same place, so returns stay predictable.
    bool choose_next() {
        while (turn < thread_count && arena.states[arena.order[turn]] != State::ready) ++turn;
        if (turn == thread_count) return false;
        current = arena.order[turn++];
        context.thread = arena.threads[current].index;
        if (observer) observer->resume(current);
        return true;
    }

    static void run_thread() {
        Worker& self = *static_cast<Worker*>(pthread_getspecific(faults::running));
        self.run_kernel();
        self.exit_thread();
    }

    // A thread that has exited counts as having arrived.
    void exit_thread() {
        const unsigned warp = current / 32;
        arena.states[current] = State::exited;
        arena.live[warp] &= ~(1u << current % 32);
        if (--live_count) release_barrier();
        for (unsigned lane = 0; lane < 32 && arena.waiting[warp]; ++lane)
            if (arena.waiting[warp] >> lane & 1) release_warp(warp, arrival_of(warp, lane).mask);
        hand_over();
    }

    Arrival& arrival_of(unsigned warp, unsigned lane) { return *arena.threads[32 * warp + lane].arrival; }

    void release_barrier() {
        if (arrived < live_count) return;
        for (unsigned i = 0; i < thread_count; ++i)
            if (arena.states[i] == State::at_barrier) arena.states[i] = State::ready;
        passed_votes = votes, arrived = votes = 0;
        if (observer) observer->pass_barrier();
    }

    // Lanes meet if they name the same live lanes in the same kind of operation, wherever it is in the code.
    void release_warp(unsigned warp, unsigned mask) {
        const unsigned lanes = mask & arena.live[warp];
        if (lanes & ~arena.waiting[warp]) return;
        const Arrival& first = arrival_of(warp, __builtin_ctz(lanes));
        Bits values[32] = {}, ballot = 0, total = first.value;  // a shuffle from a lane that is absent gives 0
        for (unsigned rest = lanes; rest; rest &= rest - 1) {
            const unsigned lane = __builtin_ctz(rest);
            const Arrival& arrival = arrival_of(warp, lane);
            if ((arrival.mask & arena.live[warp]) != lanes || arrival.kind != first.kind) return;
            values[lane] = arrival.value;
            ballot |= Bits(arrival.value != 0) << lane;
            if (first.combine && &arrival != &first) total = first.combine(total, arrival.value);
        }
        for (unsigned rest = lanes; rest; rest &= rest - 1) {
            Arrival& arrival = arrival_of(warp, __builtin_ctz(rest));
            if (arrival.kind == Collective::match) {
                for (unsigned lane = 0; lane < 32; ++lane)
                    arrival.result |= lanes & (values[lane] == arrival.value) << lane;
            } else {
                arrival.result = arrival.kind == Collective::shuffle  ? values[arrival.source % 32]
                                 : arrival.kind == Collective::ballot ? ballot : total;
            }
            arena.states[32 * warp + __builtin_ctz(rest)] = State::ready;
        }
        arena.waiting[warp] &= ~lanes;
        if (observer) observer->pass_warp(warp, lanes);
    }

    // __activemask gives the lanes that are at its line once nothing else can run. The earliest line goes first, so
    // that lanes which took a branch catch up with those which skipped it.
    bool release_converging() {
        bool progress = false;
        for (unsigned first = 0; first < thread_count; first += 32) {
            Bits line = ~0ull;
            unsigned lanes = 0;
            for (unsigned lane = 0; lane < 32 && first + lane < thread_count; ++lane) {
                if (arena.states[first + lane] != State::converging) continue;
                const Bits own = arrival_of(first / 32, lane).value;
                if (own < line) line = own, lanes = 0;
                if (own == line) lanes |= 1u << lane;
            }
            for (unsigned rest = lanes; rest; rest &= rest - 1, progress = true) {
                arrival_of(first / 32, __builtin_ctz(rest)).result = lanes;
                arena.states[first + __builtin_ctz(rest)] = State::ready;
            }
        }
        return progress;
    }

    // Only a warp operation can be the cause: if all live threads were at barriers, they would have passed.
    [[noreturn]] void report_deadlock() {
        unsigned stuck = 0;
        while (arena.states[stuck] != State::in_warp) ++stuck;
        const unsigned warp = stuck / 32, lanes = arena.threads[stuck].arrival->mask & arena.live[warp];
        const unsigned absent = lanes & ~arena.waiting[warp];
        const unsigned other = 32 * warp + (absent ? __builtin_ctz(absent) : 31 - __builtin_clz(lanes));
        if (observer) observer->deadlock(stuck, other);
        context.thread = arena.threads[stuck].index;
        fail("deadlock: the lanes in a warp operation's mask never all reach it; check=True finds the line");
    }
};

void* help(void* job);

// Each worker starts the next while blocks are left, so a short launch does not pay for every core.
void work(Job& job) {
    Arena* arena = take_arena();
    if (!arena) return;
    const Bits taken = __atomic_load_n(&job.next_block, __ATOMIC_RELAXED);
    if (++job.workers < job.launch.cores && taken + 1 < job.blocks && job.workers < job.blocks) {
        pthread_t helper;
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, 8 << 20);
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
        __atomic_add_fetch(&job.owners, 1, __ATOMIC_RELAXED);
        if (pthread_create(&helper, &attributes, help, &job) != 0) job.release();
        pthread_attr_destroy(&attributes);
    }
    Worker(job, *arena).run();
    return_arena(arena);
}

// On a busy machine a helper may not get a core until all is done, so nobody waits for one that has not begun.
void* help(void* shared_job) {
    Job& job = *static_cast<Job*>(shared_job);
    pthread_mutex_lock(&job.lock);
    if (!job.closed) {
        Helper self{pthread_self(), job.busy_helpers};
        job.busy_helpers = &self;
        pthread_mutex_unlock(&job.lock);
        work(job);
        interrupts::block();  // one that is still on its way ends with this thread
        pthread_mutex_lock(&job.lock);
        Helper** link = &job.busy_helpers;
        while (*link != &self) link = &(*link)->next;
        *link = self.next;
        pthread_cond_signal(&job.idle);
    }
    pthread_mutex_unlock(&job.lock);
    job.release();
    return nullptr;
}

// A handler cannot take the job's lock, so it is here that Ctrl-C is passed on to the helpers.
void wait_for_helpers(Job& job) {
    constexpr long SECOND = 1000000000, PAUSE = SECOND / 20;
    pthread_mutex_lock(&job.lock);
    job.closed = true;
    while (job.busy_helpers) {
        if (job.launch.interruptible && interrupts::pending)
            for (Helper* helper = job.busy_helpers; helper; helper = helper->next) pthread_kill(helper->thread, SIGINT);
        timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        const timespec soon = {now.tv_sec + (now.tv_nsec + PAUSE) / SECOND, (now.tv_nsec + PAUSE) % SECOND};
        pthread_cond_timedwait(&job.idle, &job.lock, &soon);
    }
    pthread_mutex_unlock(&job.lock);
}

}  // namespace

// Gives null, or why the launch failed.
extern "C" __attribute__((visibility("default"))) const char* rg_launch(PackedLaunch* launch) {
    faults::FaultHandlers on_fault;
    interrupts::InterruptHandler on_interrupt(launch->interruptible);
    Job& job = *new Job{*launch, Bits(launch->grid.x) * launch->grid.y * launch->grid.z};
    work(job);
    wait_for_helpers(job);
    const char* failure = job.failed ? launch->failure : job.workers ? nullptr : "to start: no memory for its stacks";
    job.release();
    fflush(stdout);
    return failure;
}
