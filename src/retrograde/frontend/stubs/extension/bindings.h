// The blocks that give an extension's functions their names. Each is run once, when the files are loaded.
#pragma once
#pragma clang system_header

#pragma clang force_cuda_host_device begin
namespace pybind11 {

struct RG_OPAQUE none { RG_PYTHON("None") none(); };
struct RG_OPAQUE arg {
  RG_PYTHON("Keyword($0)") explicit arg(const char*);
  template <class T> RG_PYTHON("Keyword($0.name, ($1,))") arg operator=(const T&) const;
  RG_PYTHON("$0") arg noconvert(bool = true) const;
  RG_PYTHON("$0") arg none(bool = true) const;
};
RG_IGNORED(kw_only);
RG_IGNORED(gil_scoped_release);
RG_IGNORED(gil_scoped_acquire);
template <class... Guards> RG_IGNORED(call_guard);
inline namespace literals { RG_PYTHON("Keyword($0)") arg operator""_a(const char*, size_t); }

struct RG_OPAQUE __rg_attribute { template <class T> RG_PYTHON("$0($1)") void operator=(const T&) const; };
struct RG_OPAQUE module_ {
  template <class F, class... Extra>
  RG_PYTHON("$0.define($1, $F2, $*3)") module_& def(const char*, F&&, const Extra&...);
  RG_PYTHON("$0.attribute($1)") __rg_attribute attr(const char*);
  RG_PYTHON("$0.attribute('__doc__')") __rg_attribute doc();
  RG_PYTHON("$0.submodule($1)") module_ def_submodule(const char*, const char* = "");
};
using module = module_;

template <class... Parameters> struct __rg_overload {
  template <class R> constexpr auto operator()(R (*function)(Parameters...)) const { return function; }
};
template <class... Parameters> constexpr __rg_overload<Parameters...> overload_cast{};

template <class Enum> struct RG_OPAQUE enum_ {
  template <class... Extra> RG_PYTHON("$0.enumeration($1)") enum_(module_&, const char*, const Extra&...);
  RG_PYTHON("$0.value($1, $2)") enum_& value(const char*, Enum, const char* = "");
  RG_PYTHON("$0.export()") enum_& export_values();
};

// A class is refused where Python asks for it, so that the module's functions still load.
template <class... Parameters> RG_IGNORED(init);
#define RG_MEMBER(name) template <class... Any> RG_PYTHON("$0") class_& name(const Any&...);
template <class... Types> struct RG_OPAQUE class_ {
  template <class... Extra> RG_PYTHON("$0.bound_class($1)") class_(module_&, const char*, const Extra&...);
  RG_MEMBER(def) RG_MEMBER(def_static) RG_MEMBER(def_readwrite) RG_MEMBER(def_readonly) RG_MEMBER(def_property)
  RG_MEMBER(def_property_readonly)
};
#undef RG_MEMBER

}

namespace c10 {
enum class DispatchKey { CUDA, CPU, Other, Meta = Other, Autograd = Other, AutogradCUDA = Other };
}

namespace torch {
struct RG_OPAQUE Library {
  RG_PYTHON("$0.declare($1)") Library& def(const char*);
  template <class F> RG_PYTHON("$0.declare($1, $F2)") Library& def(const char*, F&&);
  template <class F> RG_PYTHON("$0.implement($1, $F2)") Library& impl(const char*, F&&);
  template <class F> RG_PYTHON("$0.implement($1, $F3, $2 == 1, $2 == 0)") Library& impl(const char*, DeviceType, F&&);
  template <class F> RG_PYTHON("$0.implement($1, $F3, $2 == 0, $2 == 1)") Library& impl(const char*, DispatchKey, F&&);
  RG_PYTHON("$0") Library& set_python_module(const char*, const char* = "");
};
template <class F> F wrap_pybind_function(F function) { return function; }
}
#pragma clang force_cuda_host_device end

#define RG_JOINED(a, b) a##b
#define RG_BINDINGS(number, where, ...) \
  static __attribute__((annotate("bindings " where))) void RG_JOINED(__rg_bindings, number)(__VA_ARGS__)
#define PYBIND11_MODULE(name, m, ...) RG_BINDINGS(__COUNTER__, "", pybind11::module_& m)
#define TORCH_LIBRARY(name, m) RG_BINDINGS(__COUNTER__, #name, torch::Library& m)
#define TORCH_LIBRARY_FRAGMENT(name, m) RG_BINDINGS(__COUNTER__, #name, torch::Library& m)
#define TORCH_LIBRARY_IMPL(name, key, m) RG_BINDINGS(__COUNTER__, #name " " #key, torch::Library& m)
#define TORCH_FN(...) (__VA_ARGS__)
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema
