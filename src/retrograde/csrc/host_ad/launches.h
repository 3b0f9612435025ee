// A kernel's launch, forwards and back.
#pragma once

#include "transfers.h"

namespace rg::host_ad {

class LaunchEvent : public Event {
public:
    static void run(Machine& machine, const Kernel& kernel, const Shape& shape, const Operand* operands) {
        auto event = std::make_unique<LaunchEvent>(machine, kernel, shape, operands);
        const bool is_active = machine.records && event->find_active();
        if (machine.remembers) event->remember();
        machine.backend.launch(event->launch);
        if (is_active) machine.tape.add(std::move(event), machine.site);
    }

    LaunchEvent(Machine& machine, const Kernel& kernel, const Shape& shape, const Operand* operands)
        : machine(machine),
          kernel(kernel),
          launch{kernel.number, 0, shape, std::vector<Argument>(kernel.count)},
          parts(kernel.count) {
        std::vector<Block*> written;
        for (int at = 0; at < kernel.count; ++at) {
            const Parameter& parameter = kernel.parameters[at];
            Argument& argument = launch.arguments[at];
            argument.value = operands[at].value;
            parts[at].id = operands[at].id, parts[at].floats = parameter.floats;
            if (!parameter.is_pointer || !argument.value || operands[at].reach.empty()) continue;
            const Place given = machine.memory.find(reinterpret_cast<void*>(argument.value), 0, "launch is given");
            if (given.block->space == Space::host)
                throw Failure{"'" + std::string(parameter.name) + "' of " + kernel.name + " is given host memory (" +
                              given.block->describe() + "): copy it to memory from cudaMalloc"};
            const Place place = parts[at].place = machine.on_device(given);
            parts[at].is_bounded = operands[at].reach.end <= place.block->size - place.offset;
            parts[at].reach = (operands[at].reach + place.offset) & place.block->whole();
            find_type(at);
            const Range whole = {0, place.block->size - (layout(at).narrow ? place.block->size % 2 : 0)};
            const Range reach = parts[at].reach = parts[at].reach & whole;
            argument.value = bits(place.address());
            argument.size = std::max(reach.end - place.offset, Size(0));
            argument.reaches_back = reach.begin < place.offset;
            if (reach.empty())
                parts[at].place = {};
            else if (parameter.written)
                written.push_back(given.block);
        }
        for (int at : arrays()) {
            if (!kernel.parameters[at].written) continue;
            inherit_type(at);
            const bool integers = kernel.parameters[at].writes_integers && !launch.arguments[at].holds;
            Machine::note_write(*parts[at].place.block, parts[at].floats, integers);
        }
        for (Block* block : written) {
            if (!block->twin) continue;
            Machine::note_write(*block, 0, false);
            block->host_is_newer = false, block->device_is_newer = true;
        }
    }

    bool mark() override {
        bool is_useful = false;
        for (int at : active) is_useful |= kernel.parameters[at].written && parts[at].place.block->useful;
        if (!is_useful) return false;
        if (!obstacle.empty()) throw Failure{obstacle};
        if (!has_gradient) machine.backend.refuse(launch);
        for (int at : active) {
            if (Block* block = parts[at].place.block) {
                if (layout(at).narrow && (span(at).begin % 2 || parts[at].place.offset % 2))
                    throw Failure{"'" + std::string(kernel.parameters[at].name) + "' of " + kernel.name +
                                  " is given 16-bit floats at an odd offset in " + block->describe()};
                block->useful = true;
                machine.shadows.expect(*block, span(at), layout(at));
            } else {
                machine.tape.use(parts[at].id);
            }
        }
        return true;
    }

    void reverse() override {
        machine.history.recall(step, uses);
        std::vector<std::pair<int, Owned>> own;  // adjoints that stand in for shadows
        std::vector<int> direct;
        for (int at = 0; at < kernel.count; ++at)
            if (launch.arguments[at].named && !parts[at].place.block && !kernel.parameters[at].is_pointer)
                launch.arguments[at].adjoint = machine.tape.cell(parts[at].id, at, kernel.parameters[at].floats);
        for (int at : arrays()) {
            Argument& argument = launch.arguments[at];
            const Part& part = parts[at];
            if (argument.read) argument.value = bits(uses[part.use].before->origin + part.place.offset);
            if (!argument.named) continue;
            const auto overlaps = [&](int other) { return shares_block(at, other) && span(other).meets(span(at)); };
            if (part.is_active && std::none_of(direct.begin(), direct.end(), overlaps)) {
                set_adjoint(at, shadow_of(at, span(at)));
                direct.push_back(at);
            } else {
                own.emplace_back(at, stand_in(at));
            }
        }
        machine.backend.pull_back(launch);
        for (const auto& [at, memory] : own)
            if (parts[at].is_active)
                machine.memory.add(shadow_of(at, parts[at].reach), adjoint_of_reach(at), true,
                                   adjoint_bytes(at, parts[at].reach.size()),
                                   layout(at).sums_of(parts[at].floats));
    }

private:
    struct Part {
        Place place = {};      // none for a scalar, or an array that is not touched
        Range reach = {0, 0};  // within the block
        Id id = 0;
        int use = 0;
        bool is_active = false;
        bool is_bounded = false;   // `reach` does not just run to the end of the block
        Floats floats = 0;         // as which its adjoints are taken
        Floats before = 0;         // what it holds that has a derivative
        bool is_misread = false;   // that is loaded as another type, in a way that no gradient can follow
        bool gets_bits = false;    // it is given integers that are made from such floats
    };

    static bool is_one_float(Floats types) { return types == F16 || types == BF16 || types == F32 || types == F64; }

    Size first_byte(int at) const {
        const Part& part = parts[at];
        return part.is_bounded ? part.reach.begin : std::max(part.reach.begin, part.place.offset);
    }

    // What is in an array decides its type, where the kernel takes it as integers or only copies it.
    void find_type(int at) {
        const Parameter& parameter = kernel.parameters[at];
        Part& part = parts[at];
        const Contents& contents = part.place.block->contents;
        const Size first = first_byte(at);
        part.before = contents.within({first, part.is_bounded && !parameter.floats ? part.reach.end : first + 1});
        if (!part.before || part.before & parameter.floats) return;
        if (is_one_float(part.before) && (!parameter.floats || parameter.only_copied))
            launch.arguments[at].holds = part.floats = part.before;
        else
            part.is_misread = parameter.loaded && !parameter.only_indexes;
    }

    // An array that is given copies of floats holds those floats from then on.
    void inherit_type(int at) {
        const Parameter& parameter = kernel.parameters[at];
        Floats given = 0;
        for (int source = 0; source < kernel.count; ++source) {
            const Part& part = parts[source];
            if (!(parameter.sources >> source % 64 & 1) || !(part.before || part.id)) continue;
            given |= kernel.parameters[source].only_copied && part.before == part.floats ? part.floats : BITS;
        }
        if (is_one_float(given) && parameter.only_copied) {
            parts[at].floats = given;
            launch.arguments[at].holds = given == parameter.floats ? 0 : given;
        } else if (given && !parameter.floats) {
            parts[at].gets_bits = true;
        }
    }

    void note_contents(int at) {
        const Parameter& parameter = kernel.parameters[at];
        const Part& part = parts[at];
        Contents& contents = part.place.block->contents;
        const Range range = {first_byte(at), part.reach.end};
        if (part.gets_bits)
            contents.set(range, BITS, part.is_bounded);
        else if (part.is_active && (parameter.floats || (parameter.only_copied && parameter.sources)))
            contents.set(range, part.floats, part.is_bounded);
        else if (part.is_bounded && !parameter.only_copied)  // unlike padding, computed integers fill their array
            contents.set(range, 0);
        else
            contents.end_at(range.begin);
    }

    // The positions of those that are touched, the written ones first.
    std::vector<int> arrays() const {
        std::vector<int> found;
        for (bool written : {true, false})
            for (int at = 0; at < kernel.count; ++at)
                if (parts[at].place.block && kernel.parameters[at].written == written) found.push_back(at);
        return found;
    }

    bool shares_block(int a, int b) const { return parts[a].place.block == parts[b].place.block; }
    // A gradient may copy an array from where its pointer points.
    Range span(int at) const { return {std::min(parts[at].reach.begin, parts[at].place.offset), parts[at].reach.end}; }
    Layout layout(int at) const {
        const Floats type = parts[at].floats;
        return {is_narrow(type) ? type : Floats(0)};
    }
    Size adjoint_bytes(int at, Size bytes) const { return bytes * layout(at).scale(); }
    char* shadow_of(int at, Range range) { return machine.shadows.of(*parts[at].place.block, range, layout(at)); }
    char* adjoint_of_reach(int at) const {
        const Size offset = parts[at].reach.begin - parts[at].place.offset;
        return static_cast<char*>(launch.arguments[at].adjoint) + adjoint_bytes(at, offset);
    }
    void set_adjoint(int at, char* start_of_span) {
        launch.arguments[at].adjoint = start_of_span + adjoint_bytes(at, parts[at].place.offset - span(at).begin);
    }

    // Zeros, but for the seed of an output, which moves here.
    Owned stand_in(int at) {
        const Part& part = parts[at];
        const Size padding = (part.place.block->misalignment() + span(at).begin) % 16;
        Owned memory = machine.memory.zeros(adjoint_bytes(at, padding + span(at).size()), true);
        set_adjoint(at, memory.get() + adjoint_bytes(at, padding));
        if (part.is_active && kernel.parameters[at].written) {
            char* const seed = shadow_of(at, part.reach);
            machine.memory.copy(adjoint_of_reach(at), true, seed, true, adjoint_bytes(at, part.reach.size()));
            machine.memory.fill(seed, true, 0, adjoint_bytes(at, part.reach.size()));
        }
        return memory;
    }

    // Whether the launch has a backward pass. If so, this chooses its gradient.
    bool find_active() {
        bool reads_varied = false, writes_varied = false;
        for (int at = 0; at < kernel.count; ++at) {
            const Part& part = parts[at];
            const Block* block = part.place.block;
            reads_varied |= block ? block->varied && part.floats && kernel.parameters[at].loaded : part.id != 0;
            if (!block || !part.is_misread) continue;
            reads_varied = true;
            obstacle = "'" + std::string(kernel.parameters[at].name) + "' of " + kernel.name +
                       " is given the bits of floats that have a derivative, and takes them as another type";
        }
        for (int at = 0; at < kernel.count; ++at) {
            const Parameter& parameter = kernel.parameters[at];
            Part& part = parts[at];
            Block* block = part.place.block;
            part.is_active =
                block ? part.floats && (block->varied || (parameter.written && reads_varied)) : part.id != 0;
            writes_varied |= part.is_active && parameter.written;
            if (part.is_active) active.push_back(at);
            if (block && parameter.written) note_contents(at);
        }
        if (!writes_varied) return false;
        for (int at : active) {
            const Place place = parts[at].place;
            launch.arguments[at].named = true;
            if (!place.block) continue;
            machine.tape.vary(*place.block);
            launch.arguments[at].adjoint =
                (place.block->shadow ? place.block->shadow : place.block->base) + place.offset;
        }
        find_obstacle();
        has_gradient = obstacle.empty() && machine.backend.prepare(launch);
        return true;
    }

    // A gradient takes each array apart from the others. That is right unless one reads what another wrote.
    void find_obstacle() {
        for (int a : arrays())
            for (int b : arrays()) {
                const Parameter &first = kernel.parameters[a], &second = kernel.parameters[b];
                if (a == b || !first.written || !shares_block(a, b) || !parts[a].reach.meets(parts[b].reach)) continue;
                const bool in_step = first.lockstep_group && first.lockstep_group == second.lockstep_group &&
                                     parts[a].place.offset == parts[b].place.offset;
                if (second.written || second.loaded_late || (second.loaded_in_a_later_iteration && !in_step))
                    obstacle = "'" + std::string(first.name) + "' of " + kernel.name +
                               " is written, and may overlap '" + second.name +
                               "', which is used after that: give them separate allocations";
            }
    }

    void remember() {
        std::vector<std::pair<int, int>> places;  // each array's position, and its use's
        for (int at : arrays()) {
            Part& part = parts[at];
            const Parameter& parameter = kernel.parameters[at];
            for (part.use = 0; part.use < int(uses.size()) && uses[part.use].block != part.place.block;) ++part.use;
            if (part.use == int(uses.size())) uses.push_back({part.place.block});
            Use& use = uses[part.use];
            use.is_read |= parameter.loaded;
            if (parameter.written) use.written = use.written | part.reach;
            if (launch.arguments[at].read) use.wanted = use.wanted | span(at);
            places.emplace_back(at, part.use);
        }
        const auto repeat = [&backend = machine.backend, again = launch, places, uses = uses](char* const* origins) {
            Launch moved = again;
            for (const auto& [at, use] : places)
                moved.arguments[at].value += bits(origins[use]) - bits(uses[use].block->base);
            backend.launch(moved);
        };
        machine.history.record(uses, kernel.repeatable ? repeat : decltype(Step::run)());
        step = machine.history.now() - 1;
    }

    Machine& machine;
    const Kernel& kernel;
    Launch launch;
    std::vector<Part> parts;
    std::vector<int> active;
    std::vector<Use> uses;
    Size step = -1;
    bool has_gradient = false;
    std::string obstacle;
};

}  // namespace rg::host_ad
