// The run for Python, which serves as the back end through one callback. host_ad/bridge.py mirrors the layouts here.
#include <optional>

#include "run.h"

namespace rg::host_ad {
namespace {

enum Service { ALLOCATE, RELEASE, COPY, FILL, ADD, WIDEN, ROUND, SYNCHRONIZE, LAUNCH, PREPARE, PULL_BACK, POLL };

// Sets the answer, unless it fails. Python then keeps the reason.
using Serve = void (*)(int service, Bits a, Bits b, Bits c, Bits d);

class Served final : public Backend {
public:
    Served(Serve serve, Size& answer) : serve(serve), answer(answer) {}

    void* allocate(Size bytes) override { return reinterpret_cast<void*>(ask(ALLOCATE, bytes)); }
    void release(void* address) override { serve(RELEASE, bits(address), 0, 0, 0); }
    void copy(void* to, const void* from, Size bytes, Direction direction) override {
        ask(COPY, bits(to), bits(from), bytes, Bits(direction));
    }
    void fill(void* to, int byte, Size bytes) override { ask(FILL, bits(to), byte & 0xff, bytes); }
    void add(void* to, const void* from, Size bytes, Floats type) override {
        ask(ADD, bits(to), bits(from), bytes, type);
    }
    void convert(void* floats, void* narrow, Size count, Floats type, bool widens) override {
        ask(widens ? WIDEN : ROUND, bits(floats), bits(narrow), count, type);
    }
    void synchronize() override { ask(SYNCHRONIZE); }
    void poll() override { ask(POLL); }
    void launch(const Launch& launch) override { ask(LAUNCH, launch); }
    [[noreturn]] void refuse(const Launch& launch) override { ask(PULL_BACK, launch), std::abort(); }
    void pull_back(const Launch& launch) override { ask(PULL_BACK, launch); }

    // A time loop asks the same again and again, and Python takes longer to answer than a small kernel to run.
    bool prepare(Launch& launch) override {
        const Shape& shape = launch.shape;
        std::vector<Bits> key{Bits(launch.kernel), Bits(shape.shared)};
        for (int axis = 0; axis < 3; ++axis) key.push_back(Bits(shape.grid[axis]) << 32 | shape.block[axis]);
        for (const Argument& one : launch.arguments)
            key.insert(key.end(),
                       {one.value, Bits(one.size), bits(one.adjoint), one.named, one.reaches_back, one.holds});
        if (const auto known = prepared.find(key); known != prepared.end()) return (launch = known->second).plan % 2;
        launch.plan = int(ask(PREPARE, launch));
        if (prepared.size() > MOST_REMEMBERED) prepared.clear();
        prepared.emplace(std::move(key), launch);
        return launch.plan % 2;
    }

private:
    static constexpr size_t MOST_REMEMBERED = 1024;

    Size ask(Service service, Bits a = 0, Bits b = 0, Bits c = 0, Bits d = 0) {
        answer = -1;
        serve(service, a, b, c, d);
        if (answer < 0) throw Failure{};
        return answer;
    }

    Size ask(Service service, const Launch& launch) {
        return ask(service, launch.kernel, bits(&launch.shape), bits(launch.arguments.data()), launch.plan);
    }

    Serve serve;
    Size& answer;
    std::map<std::vector<Bits>, Launch> prepared;
};

struct Outcome {
    Statistics statistics;
    int site;
    char cause[1024];
};

// A run from its forward pass to its backward pass. It holds all that the first keeps for the second.
struct Session {
    Session(Serve serve, Size& answer, Options options) : backend(serve, answer), runner(backend, options, statistics) {}

    // Runs one pass. Python's inputs are copied in and out.
    template <class Pass>
    bool attempt(Input* given, Outcome& outcome, Pass pass) {
        std::optional<Failure> failure;
        std::copy_n(given, inputs.size(), inputs.begin());
        try {
            pass();
        } catch (const Failure& thrown) {
            failure = thrown;
        } catch (const std::bad_alloc&) {
            failure = Failure{"the host is out of memory for the record of this run"};
        }
        std::copy(inputs.begin(), inputs.end(), given);
        std::fflush(stdout);
        outcome.statistics = statistics;
        if (!failure) return true;
        outcome.site = failure->site;
        std::snprintf(outcome.cause, sizeof outcome.cause, "%s", failure->cause.c_str());
        return false;
    }

    Served backend;
    Statistics statistics;
    std::vector<Input> inputs;
    std::vector<Operand> results;
    Runner runner;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* rg_open(Serve serve, Size* answer, const Options* options) { return new Session(serve, *answer, *options); }
void rg_close(void* handle) { delete static_cast<Session*>(handle); }

bool rg_record(void* handle, Input* inputs, Outcome* outcome, Function function, int input_count, Operand* results,
               int result_count) {
    Session& session = *static_cast<Session*>(handle);
    session.inputs.resize(input_count), session.results.resize(result_count);
    return session.attempt(inputs, *outcome, [&] {
        session.runner.record(function, session.inputs, session.results);
        std::copy_n(session.results.begin(), result_count, results);
    });
}

bool rg_reverse(void* handle, Input* inputs, Outcome* outcome) {
    Session& session = *static_cast<Session*>(handle);
    return session.attempt(inputs, *outcome, [&] { session.runner.reverse(session.inputs, session.results); });
}
}
#pragma GCC visibility pop

}  // namespace rg::host_ad
