// The memory that a run knows of, and owners that give it back however the run ends.
#pragma once

#include "contents.h"

namespace rg::host_ad {

constexpr Size ALIGNMENT = 256;

struct Free {
    Backend* backend = nullptr;  // null for the host's memory
    void operator()(char* memory) const { backend ? backend->release(memory) : std::free(memory); }
};
using Owned = std::unique_ptr<char, Free>;

inline Owned host_memory(Size bytes) {
    Owned memory(static_cast<char*>(bytes < FAR / 2 ? std::calloc(std::max(bytes, Size(1)), 1) : nullptr));
    if (!memory) throw Failure{"the host is out of memory: " + std::to_string(bytes) + " more bytes are needed"};
    return memory;
}

inline Owned device_memory(Backend& backend, Size bytes) {
    return Owned(static_cast<char*>(backend.allocate(std::max(bytes, Size(1)))), Free{&backend});
}

struct Version;

// One allocation, or one array of the caller's. The record outlives the memory.
struct Block {
    unsigned number;
    char* base;
    Size size;
    Space space;
    Owned memory;
    const char* argument = nullptr;  // its name, if it is the caller's
    bool read_only = false, may_free = false;
    Size writes = 0;
    std::vector<Input*> inputs;  // the caller's arrays that lie in it

    Floats floats = 0;  // the types that it may hold
    bool has_integers = false;
    bool varied = false;  // some of it may depend on a named input
    bool useful = false;  // some of it may reach a named output
    Contents contents;
    char* shadow = nullptr;
    Owned shadow_memory;

    Block* twin = nullptr;  // memory of both spaces lives on the host, with this copy on the device
    bool host_is_newer = true, device_is_newer = false;

    Version* version = nullptr;  // on the device

    bool on_device() const { return space == Space::device; }
    Range whole() const { return {0, size}; }
    Size misalignment() const { return Size(reinterpret_cast<Bits>(base) % ALIGNMENT); }
    std::string describe() const {
        return argument ? "'" + std::string(argument) + "'" : "an allocation of " + std::to_string(size) + " bytes";
    }
};

struct Place {
    Block* block;
    Size offset;

    char* address() const { return block->base + offset; }
};

class Memory {
public:
    explicit Memory(Backend& backend) : backend(backend) {}

    Block& operator[](unsigned number) { return blocks[number]; }
    std::deque<Block>& all() { return blocks; }

    Block& declare(void* base, Size size, Space space) {
        blocks.push_back({unsigned(blocks.size()), static_cast<char*>(base), size, space});
        std::fill(std::begin(recent), std::end(recent), nullptr);
        return *((size == FAR ? unbounded : live)[blocks.back().base] = &blocks.back());
    }

    // `misalignment` lets a copy take the kernels that were chosen for its original.
    Block& allocate(Size size, Space space, Size misalignment = 0) {
        if (size < 0) throw Failure{"this asks for " + std::to_string(Bits(size)) + " bytes"};
        Owned memory = space == Space::device ? device_memory(backend, size + misalignment) : host_memory(size);
        Block& block = declare(memory.get() + misalignment, size, space);
        block.memory = std::move(memory);
        return block;
    }

    void forget(Block& block) {
        (block.size == FAR ? unbounded : live).erase(block.base);
        std::fill(std::begin(recent), std::end(recent), nullptr);
    }

    // Where `bytes` at `pointer` lie; no block if nowhere.
    Place look_up(const void* pointer, Size bytes) {
        const char* address = static_cast<const char*>(pointer);
        for (Block* block : recent)
            if (block && holds(*block, address, bytes) && bytes) return {block, address - block->base};
        Block* block = last_before(live, address);
        if (block && holds(*block, address, bytes)) {
            recent[turn++ % std::size(recent)] = block;
            return {block, address - block->base};
        }
        if (Block* open = last_before(unbounded, address); open && !(block && holds(*block, address, 1)))
            return {open, address - open->base};
        return {};
    }

    // `verb` says what is done with them.
    Place find(const void* pointer, Size bytes, const char* verb) {
        if (const Place place = look_up(pointer, bytes); place.block) return place;
        const char* address = static_cast<const char*>(pointer);
        const Block* block = last_before(live, address);
        const std::string what = "this " + std::string(verb);
        if (!address) throw Failure{what + " a null pointer"};
        if (!block || !holds(*block, address, 0)) throw Failure{what + " memory that is freed or in no array"};
        throw Failure{what + " " + std::to_string(Bits(bytes)) + " bytes at offset " +
                      std::to_string(address - block->base) + ", past the end of " + block->describe()};
    }

    Owned zeros(Size bytes, bool on_device) {
        if (!on_device) return host_memory(bytes);
        Owned memory = device_memory(backend, bytes);
        fill(memory.get(), true, 0, bytes);
        return memory;
    }

    void copy(void* to, bool to_device, const void* from, bool from_device, Size bytes) {
        if (!bytes) return;
        if (!to_device && !from_device) return (void)std::memmove(to, from, bytes);
        backend.copy(to, from, bytes,
                     !to_device    ? Direction::to_host
                     : from_device ? Direction::within_device
                                   : Direction::to_device);
    }

    void fill(void* to, bool on_device, int byte, Size bytes) {
        if (bytes) on_device ? backend.fill(to, byte, bytes) : (void)memset(to, byte, bytes);
    }

    void add(char* to, const char* from, bool on_device, Size bytes, Floats type) {
        if (type & (type - 1))
            throw Failure{"this memory mixes floats of several types, whose adjoints cannot be added"};
        if (!type || !bytes) return;
        if (on_device) return backend.add(to, from, bytes, type);
        if (type == I32) return add_on_host<unsigned>(to, from, bytes);
        if (type == I64) return add_on_host<Bits>(to, from, bytes);
        if (type == F32) return add_on_host<float>(to, from, bytes);
        if (type == F64) return add_on_host<double>(to, from, bytes);
        for (Size at = 0; at + 2 <= bytes; at += 2) put(to + at, type, get(to + at, type) + get(from + at, type));
    }

    static Size size_of(Floats type) { return type & (F64 | I64) ? 8 : type & (F32 | I32) ? 4 : 2; }

    static double get(const char* address, Floats type) {
        if (type & (I32 | I64)) return type == I32 ? read<int>(address) : double(read<Size>(address));
        if (type == F64) return read<double>(address);
        return type == F32   ? read<float>(address)
               : type == F16 ? float(read<half>(address))
                             : float(read<bfloat16>(address));
    }

    static void put(char* address, Floats type, double value) {
        if (type == F64) return write(address, value);
        if (type == F32) return write(address, float(value));
        type == F16 ? write(address, half(value)) : write(address, bfloat16(value));
    }

private:
    using Index = std::map<const char*, Block*>;

    static bool holds(const Block& block, const char* address, Size bytes) {
        return address >= block.base && bytes >= 0 && bytes <= block.size - (address - block.base);
    }

    static Block* last_before(const Index& index, const char* address) {
        const auto after = index.upper_bound(address);
        return after == index.begin() ? nullptr : std::prev(after)->second;
    }

    template <class T>
    static void add_on_host(char* to, const char* from, Size bytes) {
        for (Size at = 0; at + Size(sizeof(T)) <= bytes; at += sizeof(T))
            write(to + at, read<T>(to + at) + read<T>(from + at));
    }

    Backend& backend;
    std::deque<Block> blocks;
    Index live, unbounded;
    Block* recent[4] = {};
    unsigned turn = 0;
};

}  // namespace rg::host_ad
