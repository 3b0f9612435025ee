// `at::Tensor`, as a wrapper uses it. values.h explains RG_PYTHON.
//
// Operations that only compute are not listed. RG_TENSOR_METHODS and RG_TENSOR_FUNCTIONS declare those that the source
// names, from the installed PyTorch's own schemas.
#pragma once
#pragma clang system_header
#include "values.h"

#pragma clang force_cuda_host_device begin
namespace at {

struct Tensor;
using TensorList = ArrayRef<Tensor>;
struct RG_OPAQUE Generator {};

namespace indexing {
constexpr nullopt_t None = nullopt;
struct RG_OPAQUE EllipsisIndexType { RG_PYTHON("...") constexpr EllipsisIndexType() {} };
constexpr EllipsisIndexType Ellipsis;
struct RG_OPAQUE Slice {
  RG_PYTHON("slice($0, $1, $2)") Slice(optional<int64_t> = None, optional<int64_t> = None, optional<int64_t> = None);
};
struct RG_OPAQUE TensorIndex { template <class T> RG_PYTHON("$0") TensorIndex(const T&); };
}

struct RG_OPAQUE DeprecatedTypeProperties {  // held as a tensor's TensorOptions
  RG_PYTHON("($0.device.type == 'cuda')") bool is_cuda() const;
  RG_PYTHON("$0.dtype") ScalarType scalarType() const;
  RG_PYTHON("$0") operator TensorOptions() const;
  RG_PYTHON("dtype_text($0.dtype)") std::string toString() const;
};
RG_COMPARED(DeprecatedTypeProperties, DeprecatedTypeProperties)

template <class Accessor, class T> RG_PYTHON("$0.accessor($1, $2)") Accessor __rg_accessor(const Tensor&, T*, int);

struct RG_OPAQUE Tensor {
  RG_PYTHON("UNDEFINED") Tensor();
  Tensor(const Tensor&) = default;
  RG_PYTHON("assign($1, $&0)[0]") Tensor& operator=(const Tensor&) &;
  RG_PYTHON("$0.copy_from($1)") Tensor& operator=(const Tensor&) &&;  // `y[i] = x`
  RG_PYTHON("aten('fill_.Scalar', $0, $1)") Tensor& operator=(const Scalar&) &&;

  RG_PYTHON("($0 is not UNDEFINED)") bool defined() const;
  RG_PYTHON("($0 is $1)") bool is_same(const Tensor&) const;
  RG_PYTHON("$0.tensor.size($1)") int64_t size(int64_t) const;
  RG_PYTHON("$0.tensor.stride($1)") int64_t stride(int64_t) const;
  RG_PYTHON("$0.tensor.shape") IntArrayRef sizes() const;
  RG_PYTHON("$0.tensor.stride()") IntArrayRef strides() const;
  RG_PYTHON("$0.tensor.dim()") int64_t dim() const;
  RG_PYTHON("$0.tensor.dim()") int64_t ndimension() const;
  RG_PYTHON("$0.numel()") int64_t numel() const;
  RG_PYTHON("$0.tensor.element_size()") int64_t element_size() const;
  RG_PYTHON("$0.tensor.element_size()") size_t itemsize() const;
  RG_PYTHON("$0.storage_offset()") int64_t storage_offset() const;
  size_t nbytes() const { return numel() * element_size(); }
  RG_PYTHON("$0.is_contiguous($1)") bool is_contiguous(MemoryFormat = MemoryFormat::Contiguous) const;
  RG_PYTHON("$0.suggested_format()") MemoryFormat suggest_memory_format() const;
  RG_PYTHON("$0.tensor.is_floating_point()") bool is_floating_point() const;
  RG_PYTHON("$0.tensor.is_complex()") bool is_complex() const;
  RG_PYTHON("False") bool is_sparse() const;  // a call refuses any other
  RG_PYTHON("0") Layout layout() const;
  RG_PYTHON("$0.tensor.requires_grad") bool requires_grad() const;
  RG_PYTHON("$0") const Tensor& set_requires_grad(bool) const;
  RG_PYTHON("$0.scalar_type") ScalarType scalar_type() const;
  RG_PYTHON("$0.scalar_type") TypeMeta dtype() const;
  RG_PYTHON("$0.options()") TensorOptions options() const;
  RG_PYTHON("$0.options()") DeprecatedTypeProperties type() const;
  RG_PYTHON("$0.device") Device device() const;
  RG_PYTHON("device_index($0.device)") int64_t get_device() const;
  RG_PYTHON("($0.device.type == 'cuda')") bool is_cuda() const;
  RG_PYTHON("($0.device.type == 'cpu')") bool is_cpu() const;

#define RG_POINTER(name, qualifier)                                              \
  template <class T> RG_PYTHON("$0.pointer($R)") qualifier T* name() const;      \
  RG_PYTHON("$0.pointer($R)") qualifier void* name() const;
  RG_POINTER(data_ptr, ) RG_POINTER(mutable_data_ptr, ) RG_POINTER(const_data_ptr, const)
#undef RG_POINTER
  template <class T> RG_PYTHON("$0.pointer($R)") T* data() const;
  RG_PYTHON("$0") Tensor data() const;
#define RG_ACCESSOR(name, Default)                                                                                \
  template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = Default>           \
  GenericPackedTensorAccessor<T, N, Traits, Index> name() const {                                                 \
    return __rg_accessor<GenericPackedTensorAccessor<T, N, Traits, Index>>(*this, data_ptr<T>(), N);              \
  }
  RG_ACCESSOR(packed_accessor32, int32_t) RG_ACCESSOR(packed_accessor64, int64_t) RG_ACCESSOR(accessor, int64_t)
  RG_ACCESSOR(packed_accessor, int64_t) RG_ACCESSOR(generic_packed_accessor, int64_t)
#undef RG_ACCESSOR
  RG_PYTHON("$0.item()") Scalar item() const;
  template <class T> RG_PYTHON("number($0.item(), $R)") T item() const;

  RG_PYTHON("$0.contiguous($1)") Tensor contiguous(MemoryFormat = MemoryFormat::Contiguous) const;
  RG_PYTHON("$0.to($1, $3)") Tensor to(TensorOptions, bool = false, bool = false) const;
  RG_PYTHON("$0.to(TensorOptions($2, $1), $4)") Tensor to(Device, ScalarType, bool = false, bool = false) const;
  RG_PYTHON("$0.to($1.options(), $3)") Tensor to(const Tensor&, bool = false, bool = false) const;
  RG_PYTHON("$0.to($1.options(), False)") Tensor type_as(const Tensor&) const;
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor cpu() const { return to(kCPU); }
  Tensor cuda() const { return is_cuda() ? *this : to(kCUDA); }
  RG_PYTHON("$0.copy_from($1)") Tensor& copy_(const Tensor&, bool = false) const;
  RG_PYTHON("$0.zero()") Tensor& zero_() const;
  RG_PYTHON("$0.resize($1)") const Tensor& resize_(IntArrayRef) const;
  const Tensor& resize_as_(const Tensor& other) const { return resize_(other.sizes()); }
  RG_PYTHON("$0.index([$1])") Tensor operator[](int64_t) const;
  RG_PYTHON("$0.index($1)") Tensor index(std::initializer_list<indexing::TensorIndex>) const;
  RG_PYTHON("$0.index_put($1, $2)") Tensor& index_put_(std::initializer_list<indexing::TensorIndex>, const Tensor&) const;
  RG_PYTHON("$0.index_put($1, $2)") Tensor& index_put_(std::initializer_list<indexing::TensorIndex>, const Scalar&) const;
  RG_PYTHON("empty(blank($1, $0.options() | $2))") Tensor new_empty(IntArrayRef, TensorOptions = {}) const;
  RG_PYTHON("blank($1, $0.options() | $2)") Tensor new_zeros(IntArrayRef, TensorOptions = {}) const;

  RG_PYTHON("aten('neg', $0)") Tensor operator-() const;
  RG_PYTHON("aten('bitwise_not', $0)") Tensor operator~() const;
#define RG_UPDATE(op, name)                                                                 \
  RG_PYTHON("aten('" #name "_.Tensor', $0, $1)") Tensor& operator op##=(const Tensor&);     \
  RG_PYTHON("aten('" #name "_.Scalar', $0, $1)") Tensor& operator op##=(const Scalar&);
  RG_UPDATE(+, add) RG_UPDATE(-, sub) RG_UPDATE(*, mul) RG_UPDATE(/, div)
#undef RG_UPDATE

  RG_TENSOR_METHODS
};
using TensorBase = Tensor;
RG_PRINTED(Tensor)

RG_TENSOR_FUNCTIONS

#define RG_OPERATOR(op, name)                                                               \
  RG_PYTHON("aten('" #name ".Tensor', $0, $1)") Tensor operator op(const Tensor&, const Tensor&); \
  RG_PYTHON("aten('" #name ".Scalar', $0, $1)") Tensor operator op(const Tensor&, const Scalar&);
#define RG_MIRRORED(op, name, mirror) \
  RG_OPERATOR(op, name) RG_PYTHON("aten('" #mirror ".Scalar', $1, $0)") Tensor operator op(const Scalar&, const Tensor&);
RG_MIRRORED(+, add, add) RG_MIRRORED(-, sub, rsub) RG_MIRRORED(*, mul, mul) RG_OPERATOR(/, div) RG_OPERATOR(%, remainder)
RG_MIRRORED(<, lt, gt) RG_MIRRORED(<=, le, ge) RG_MIRRORED(>, gt, lt) RG_MIRRORED(>=, ge, le)
RG_MIRRORED(==, eq, eq) RG_MIRRORED(!=, ne, ne)
RG_OPERATOR(&, bitwise_and) RG_OPERATOR(|, bitwise_or) RG_OPERATOR(^, bitwise_xor)
RG_PYTHON("aten('mul.Scalar', aten('reciprocal', $1), $0)") Tensor operator/(const Scalar&, const Tensor&);
#undef RG_OPERATOR
#undef RG_MIRRORED

#define RG_BLANK(name, how)                                                                                       \
  RG_PYTHON(how "(blank($0, $1, $2))") Tensor name(IntArrayRef, TensorOptions = {}, optional<MemoryFormat> = {}); \
  RG_PYTHON(how "(blank_like($0, $1, $2))")                                                                       \
  Tensor name##_like(const Tensor&, TensorOptions = {}, optional<MemoryFormat> = {});
RG_BLANK(empty, "empty") RG_BLANK(zeros, "")
#undef RG_BLANK
template <class T> RG_PYTHON("from_values($0, $1)") Tensor tensor(std::initializer_list<T>, TensorOptions = {});
template <class T> RG_PYTHON("from_values($0, $1)") Tensor tensor(const T&, TensorOptions = {});
inline optional<Device> device_of(const Tensor& x) { return x.device(); }

inline ScalarType __rg_scalar_type(ScalarType type) { return type; }
inline ScalarType __rg_scalar_type(const DeprecatedTypeProperties& type) { return type.scalarType(); }

struct RG_OPAQUE Context {
  RG_PYTHON("is_deterministic()") bool deterministicAlgorithms() const;
  RG_PYTHON("None") void alertNotDeterministic(const std::string&) const;
};
RG_PYTHON("None") Context& globalContext();
RG_IGNORED(NoGradGuard);
RG_IGNORED(AutoGradMode);
RG_IGNORED(AutoDispatchBelowADInplaceOrView);
RG_IGNORED(AutoDispatchBelowAutograd);
RG_IGNORED(AutoNonVariableTypeMode);

namespace cuda {
using namespace c10::cuda;
inline cudaDeviceProp* getCurrentDeviceProperties() {
  static cudaDeviceProp facts;
  return cudaGetDeviceProperties(&facts, 0), &facts;
}
inline cudaDeviceProp* getDeviceProperties(int) { return getCurrentDeviceProperties(); }
inline int warp_size() { return 32; }
}

}

namespace torch {
using Dtype = ScalarType;
constexpr Dtype kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr Dtype kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
constexpr Dtype kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong, kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
namespace cuda {
using namespace at::cuda;
RG_PYTHON("None") void synchronize(int64_t = -1);
}

// A custom autograd function is its forward pass. The compiler writes the backward one.
namespace autograd {
using Variable = Tensor;
using variable_list = std::vector<Tensor>;
using tensor_list = variable_list;
struct RG_OPAQUE __rg_saved {
  RG_PYTHON("None") __rg_saved();
  template <class T> RG_PYTHON("None") void operator=(const T&);
  RG_PYTHON("None") __rg_saved& operator[](const std::string&);
};
struct AutogradContext {
  __rg_saved saved_data;
  void save_for_backward(variable_list) {}
  void mark_dirty(const variable_list&) {}
  void mark_non_differentiable(const variable_list&) {}
  void set_materialize_grads(bool) {}
};
template <class T> struct Function {
  template <class... Arguments> static auto apply(Arguments&&... arguments) {
    AutogradContext context;
    return T::forward(&context, arguments...);
  }
};
}
}
#pragma clang force_cuda_host_device end

#include "bindings.h"
#include "macros.h"
