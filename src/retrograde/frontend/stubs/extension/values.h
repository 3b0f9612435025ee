// PyTorch's small value types, as a wrapper uses them.
//
// RG_PYTHON gives the Python expression that a call becomes: `$0` is the value of its first argument (or of its
// object), `$&0` a reference to it, `$*1` the values from the second on, `$F1` that argument as a function with its
// signature, and `$R` the dtype and size of the result or of what it points to. An RG_OPAQUE class is held as an
// immutable Python object. frameworks/torch/extension has what the expressions name.
#pragma once
#pragma clang system_header
#include "../rg_containers.h"

#define RG_PYTHON(text) __attribute__((annotate("=" text)))
#define RG_OPAQUE __attribute__((annotate("opaque")))
#define RG_IGNORED(name) \
  struct RG_OPAQUE name { template <class... Any> RG_PYTHON("None") name(const Any&...); }

#pragma clang force_cuda_host_device begin
#include <optional>

namespace std {
RG_PYTHON("environment($0)") char* getenv(const char*);
RG_PYTHON("int(str($0))") int atoi(const char*);
RG_PYTHON("($0 == $1)") bool operator==(const string&, const string&);
RG_PYTHON("($0 != $1)") bool operator!=(const string&, const string&);
template <class T> RG_PYTHON("($0 == $1)") bool operator==(const vector<T>&, const vector<T>&);
template <class T> RG_PYTHON("($0 != $1)") bool operator!=(const vector<T>&, const vector<T>&);
}
using std::atoi, std::getenv;

namespace c10 {

using std::make_optional, std::nullopt, std::nullopt_t, std::optional;
using string_view = std::string;
template <class T, unsigned = 0> using SmallVector = std::vector<T>;
template <class T> using List = std::vector<T>;
using DimVector = std::vector<int64_t>;

template <class T> struct RG_OPAQUE ArrayRef {
  using value_type = T;
  RG_PYTHON("()") ArrayRef();
  RG_PYTHON("($0,)") ArrayRef(const T&);
  RG_PYTHON("tuple($0)") ArrayRef(const std::initializer_list<T>&);
  RG_PYTHON("tuple($0)") ArrayRef(const std::vector<T>&);
  RG_PYTHON("tuple(elements($0, $1))") ArrayRef(const T*, size_t);
  template <size_t N> RG_PYTHON("tuple($0)") ArrayRef(const std::array<T, N>&);
  template <size_t N> RG_PYTHON("tuple($0)") ArrayRef(const T (&)[N]);
  RG_PYTHON("len($0)") size_t size() const;
  RG_PYTHON("(not $0)") bool empty() const;
  RG_PYTHON("Address($0, 0)[$1]") const T& operator[](size_t) const;
  RG_PYTHON("Address($0, 0)[$1]") const T& at(size_t) const;
  RG_PYTHON("$0[0]") const T& front() const;
  RG_PYTHON("$0[-1]") const T& back() const;
  RG_PYTHON("Address($0, 0)") const T* data() const;
  RG_PYTHON("Address($0, 0)") const T* begin() const;
  RG_PYTHON("end($0)") const T* end() const;
  RG_PYTHON("$0[$1:]") ArrayRef slice(size_t) const;
  RG_PYTHON("$0[$1:][:$2]") ArrayRef slice(size_t, size_t) const;
  RG_PYTHON("list($0)") std::vector<T> vec() const;
  RG_PYTHON("($0 == $1)") bool equals(ArrayRef) const;
};
using IntArrayRef = ArrayRef<int64_t>;
using IntList = IntArrayRef;
RG_PYTHON("($0 == $1)") bool operator==(IntArrayRef, IntArrayRef);
RG_PYTHON("($0 != $1)") bool operator!=(IntArrayRef, IntArrayRef);
RG_PYTHON("product($0)") int64_t multiply_integers(IntArrayRef);

struct RG_OPAQUE OptionalIntArrayRef {
  RG_PYTHON("None") OptionalIntArrayRef(nullopt_t = nullopt);
  RG_PYTHON("($0,)") OptionalIntArrayRef(int64_t);
  RG_PYTHON("$0") OptionalIntArrayRef(IntArrayRef);
  RG_PYTHON("tuple($0)") OptionalIntArrayRef(const std::initializer_list<int64_t>&);
  RG_PYTHON("tuple($0)") OptionalIntArrayRef(const std::vector<int64_t>&);
};

template <class T> RG_PYTHON("list(range($0))") std::vector<T> irange(T);
template <class T, class U> RG_PYTHON("list(range($0, $1))") std::vector<U> irange(T, U);

// In the order of DTYPES in tensors.py.
enum class ScalarType : int8_t {
  Byte, Char, Short, Int, Long, Half, Float, Double, ComplexHalf, ComplexFloat, ComplexDouble, Bool, BFloat16 = 15,
  Float8_e5m2 = 23, Float8_e4m3fn, UInt16 = 27, UInt32, UInt64
};
#define RG_NAMED(name) constexpr ScalarType k##name = ScalarType::name;
RG_NAMED(Byte) RG_NAMED(Char) RG_NAMED(Short) RG_NAMED(Int) RG_NAMED(Long) RG_NAMED(Half) RG_NAMED(Float)
RG_NAMED(Double) RG_NAMED(ComplexHalf) RG_NAMED(ComplexFloat) RG_NAMED(ComplexDouble) RG_NAMED(Bool) RG_NAMED(BFloat16)
RG_NAMED(Float8_e5m2) RG_NAMED(Float8_e4m3fn) RG_NAMED(UInt16) RG_NAMED(UInt32) RG_NAMED(UInt64)
#undef RG_NAMED
RG_PYTHON("dtype_text($0)") const char* toString(ScalarType);
RG_PYTHON("DTYPES[$0].itemsize") size_t elementSize(ScalarType);
RG_PYTHON("DTYPES[$0].is_floating_point") bool isFloatingType(ScalarType);
RG_PYTHON("DTYPES[$0].is_complex") bool isComplexType(ScalarType);
inline bool isIntegralType(ScalarType type, bool with_bool) {
  return !isFloatingType(type) && !isComplexType(type) && (with_bool || type != kBool);
}
inline ScalarType toOpMathType(ScalarType type) { return type == kHalf || type == kBFloat16 ? kFloat : type; }

template <class T> struct CppTypeToScalarType;
namespace impl {
template <ScalarType> struct ScalarTypeToCPPType;
template <ScalarType N> using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<N>::type;
}
#define RG_HELD_AS(name, ...)                                                                                       \
  template <> struct CppTypeToScalarType<__VA_ARGS__> { static constexpr ScalarType value = ScalarType::name; };    \
  template <> struct impl::ScalarTypeToCPPType<ScalarType::name> { using type = __VA_ARGS__; };
RG_HELD_AS(Byte, uint8_t) RG_HELD_AS(Char, int8_t) RG_HELD_AS(Short, int16_t) RG_HELD_AS(Int, int)
RG_HELD_AS(Long, int64_t) RG_HELD_AS(Half, c10::Half) RG_HELD_AS(Float, float) RG_HELD_AS(Double, double)
RG_HELD_AS(ComplexHalf, complex<c10::Half>) RG_HELD_AS(ComplexFloat, complex<float>)
RG_HELD_AS(ComplexDouble, complex<double>) RG_HELD_AS(Bool, bool) RG_HELD_AS(BFloat16, c10::BFloat16)
RG_HELD_AS(UInt16, uint16_t) RG_HELD_AS(UInt32, uint32_t) RG_HELD_AS(UInt64, uint64_t)
#undef RG_HELD_AS

struct RG_OPAQUE TypeMeta {  // held as its ScalarType
  RG_PYTHON("$0") ScalarType toScalarType() const;
  RG_PYTHON("DTYPES[$0].itemsize") size_t itemsize() const;
  RG_PYTHON("dtype_text($0)") const char* name() const;
};
RG_PYTHON("$0") ScalarType typeMetaToScalarType(TypeMeta);
RG_PYTHON("$0") TypeMeta scalarTypeToTypeMeta(ScalarType);

enum class DeviceType : int8_t { CPU, CUDA, HIP = 6, Meta = 9, XPU = 12, MPS };
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA, kMeta = DeviceType::Meta;
using DeviceIndex = int8_t;
struct RG_OPAQUE Device {
  RG_PYTHON("device_of_type($0, $1)") Device(DeviceType, DeviceIndex = -1);
  RG_PYTHON("device_named($0)") Device(const std::string&);
  RG_PYTHON("($0.type == 'cuda')") bool is_cuda() const;
  RG_PYTHON("($0.type == 'cpu')") bool is_cpu() const;
  RG_PYTHON("DEVICE_TYPES[$0.type]") DeviceType type() const;
  RG_PYTHON("device_index($0)") DeviceIndex index() const;
  RG_PYTHON("($0.index is not None)") bool has_index() const;
  RG_PYTHON("text($0)") std::string str() const;
};

#define RG_COMPARED(A, B) \
  RG_PYTHON("($0 == $1)") bool operator==(const A&, const B&); RG_PYTHON("($0 != $1)") bool operator!=(const A&, const B&);
RG_COMPARED(TypeMeta, TypeMeta) RG_COMPARED(TypeMeta, ScalarType) RG_COMPARED(ScalarType, TypeMeta)
RG_COMPARED(Device, Device)

enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
enum class Layout : int8_t { Strided, Sparse };
constexpr Layout kStrided = Layout::Strided, kSparse = Layout::Sparse;

struct RG_OPAQUE TensorOptions {
  RG_PYTHON("TensorOptions()") TensorOptions();
  RG_PYTHON("TensorOptions($0)") TensorOptions(ScalarType);
  RG_PYTHON("TensorOptions($0)") TensorOptions(TypeMeta);
  RG_PYTHON("TensorOptions(None, $0)") TensorOptions(Device);
  RG_PYTHON("TensorOptions(None, device_of_type($0, -1))") TensorOptions(DeviceType);
  RG_PYTHON("$0._replace(dtype=$1)") TensorOptions dtype(optional<ScalarType>) const;
  RG_PYTHON("$0._replace(dtype=$1)") TensorOptions dtype(TypeMeta) const;
  template <class T> TensorOptions dtype() const { return dtype(ScalarType(CppTypeToScalarType<T>::value)); }
  RG_PYTHON("$0._replace(device=$1)") TensorOptions device(Device) const;
  RG_PYTHON("$0._replace(device=device_of_type($1, $2))") TensorOptions device(DeviceType, DeviceIndex) const;
  RG_PYTHON("$0._replace(device=device_of_type(1, $1))") TensorOptions device_index(DeviceIndex) const;
  RG_PYTHON("$0._replace(memory_format=$1)") TensorOptions memory_format(optional<MemoryFormat>) const;
  RG_PYTHON("strided($0, $1)") TensorOptions layout(Layout) const;
  RG_PYTHON("$0") TensorOptions requires_grad(bool) const;
  RG_PYTHON("$0") TensorOptions pinned_memory(bool) const;
  RG_PYTHON("$0.scalar_type") TypeMeta dtype() const;
  RG_PYTHON("($0.device or HOST)") Device device() const;
};
inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions dtype(TypeMeta type) { return type; }
template <class T> TensorOptions dtype() { return TensorOptions().dtype<T>(); }
inline TensorOptions device(Device where) { return where; }
inline TensorOptions requires_grad(bool = true) { return {}; }
inline TensorOptions layout(Layout which) { return TensorOptions().layout(which); }

struct RG_OPAQUE Scalar {
  RG_PYTHON("0") Scalar();
  template <class T, class = __rg_promoted<void, T>> RG_PYTHON("$0") Scalar(T);
  RG_PYTHON("$0") Scalar(Half);
  RG_PYTHON("$0") Scalar(BFloat16);
  template <class T> RG_PYTHON("number($0, $R)") T to() const;
  RG_PYTHON("number($0, $R)") float toFloat() const;
  RG_PYTHON("number($0, $R)") double toDouble() const;
  RG_PYTHON("number($0, $R)") int toInt() const;
  RG_PYTHON("number($0, $R)") int64_t toLong() const;
  RG_PYTHON("number($0, $R)") bool toBool() const;
};

template <class T> RG_PYTHON("text($0)") std::string __rg_text(const T&);
RG_PYTHON("Text(chr($0))") std::string __rg_text(char);
RG_PYTHON("dtype_text($0)") std::string __rg_text(ScalarType);
RG_PYTHON("dtype_text($0)") std::string __rg_text(TypeMeta);
template <class... Parts> std::string str(const Parts&... parts) { return (std::string() + ... + __rg_text(parts)); }
#define RG_PRINTED(T)                                                                                   \
  inline std::ostream operator<<(const std::ostream& out, const T& value) { return out << __rg_text(value); } \
  inline std::ostringstream& operator<<(std::ostringstream& out, const T& value) { return out << __rg_text(value); }
RG_PRINTED(IntArrayRef) RG_PRINTED(ScalarType) RG_PRINTED(TypeMeta) RG_PRINTED(Device)

// A launch runs on its tensors' device and that device's current stream, in program order, so these have no work.
RG_IGNORED(DeviceGuard);
RG_IGNORED(OptionalDeviceGuard);
RG_IGNORED(InferenceMode);
namespace cuda {
struct RG_OPAQUE CUDAStream {
  RG_PYTHON("None") cudaStream_t stream() const;
  RG_PYTHON("None") operator cudaStream_t() const;
  RG_PYTHON("None") void synchronize() const;
};
RG_PYTHON("None") CUDAStream getCurrentCUDAStream(DeviceIndex = -1);
RG_PYTHON("None") CUDAStream getDefaultCUDAStream(DeviceIndex = -1);
RG_PYTHON("None") void device_synchronize();
RG_PYTHON("None") void set_device(DeviceIndex);
RG_PYTHON("device_index(device_of_type(1, -1))") DeviceIndex current_device();
RG_IGNORED(CUDAGuard);
RG_IGNORED(OptionalCUDAGuard);
RG_IGNORED(CUDAStreamGuard);
}

}

namespace caffe2 { using c10::TypeMeta; }
#pragma clang force_cuda_host_device end
