// PyTorch's checks, and its dispatch on dtypes.
#pragma once
#pragma clang system_header

[[noreturn]] __host__ __device__ RG_PYTHON("fail($0, $1)") void __rg_check_failed(const std::string&, const char*);
__host__ __device__ RG_PYTHON("warn($0)") void __rg_warn(const std::string&);

#define TORCH_CHECK(condition, ...) \
  if (!(condition)) { __rg_check_failed(::c10::str(__VA_ARGS__), "expected " #condition " to be true"); }
#define TORCH_CHECK_VALUE TORCH_CHECK
#define TORCH_CHECK_TYPE TORCH_CHECK
#define TORCH_CHECK_INDEX TORCH_CHECK
#define TORCH_CHECK_NOT_IMPLEMENTED TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define STD_TORCH_CHECK TORCH_CHECK
#define AT_CHECK TORCH_CHECK
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...)
#define AT_ASSERT(...) do { TORCH_CHECK(__VA_ARGS__) } while (false)
#define AT_ASSERTM AT_ASSERT
#define AT_ERROR(...) __rg_check_failed(::c10::str(__VA_ARGS__), "error")
#define C10_THROW_ERROR(type, ...) AT_ERROR(__VA_ARGS__)
#define TORCH_CHECK_EQ(a, b) AT_ASSERT((a) == (b))
#define TORCH_CHECK_NE(a, b) AT_ASSERT((a) != (b))
#define TORCH_CHECK_LT(a, b) AT_ASSERT((a) < (b))
#define TORCH_CHECK_LE(a, b) AT_ASSERT((a) <= (b))
#define TORCH_CHECK_GT(a, b) AT_ASSERT((a) > (b))
#define TORCH_CHECK_GE(a, b) AT_ASSERT((a) >= (b))
#define TORCH_WARN(...) __rg_warn(::c10::str(__VA_ARGS__));
#define TORCH_WARN_ONCE TORCH_WARN

// A call that fails raises by itself.
#define C10_CUDA_CHECK(...) ((void)(__VA_ARGS__))
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() ((void)0)
#define RECORD_FUNCTION(...)
#define C10_LIKELY(...) (__VA_ARGS__)
#define C10_UNLIKELY(...) (__VA_ARGS__)
#define C10_UNUSED
#define C10_STRINGIZE(x) #x

#define AT_DISPATCH_SWITCH(type, name, ...)                                                                    \
  [&] {                                                                                                        \
    const ::at::ScalarType __rg_chosen = ::at::__rg_scalar_type(type);                                         \
    switch (__rg_chosen) {                                                                                     \
      __VA_ARGS__                                                                                              \
      default: AT_ERROR('"', name, "\" not implemented for '", __rg_chosen, "'");                              \
    }                                                                                                          \
  }()
#define AT_PRIVATE_CASE_TYPE_USING_HINT(type, alias, ...)       \
  case type: {                                                  \
    using alias = ::c10::impl::ScalarTypeToCPPTypeT<type>;      \
    return __VA_ARGS__();                                       \
  }
#define AT_DISPATCH_CASE(type, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(type, scalar_t, __VA_ARGS__)
#define RG_CASE(name, ...) AT_DISPATCH_CASE(::at::ScalarType::name, __VA_ARGS__)

#define AT_DISPATCH_CASE_FLOATING_TYPES(...) RG_CASE(Double, __VA_ARGS__) RG_CASE(Float, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES_AND_HALF(...) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) RG_CASE(Half, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) RG_CASE(Half, __VA_ARGS__) RG_CASE(BFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_COMPLEX_TYPES(...) RG_CASE(ComplexDouble, __VA_ARGS__) RG_CASE(ComplexFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
  RG_CASE(Byte, __VA_ARGS__) RG_CASE(Char, __VA_ARGS__) RG_CASE(Int, __VA_ARGS__) RG_CASE(Long, __VA_ARGS__) RG_CASE(Short, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_AND_COMPLEX_TYPES(...) \
  AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES_AND_COMPLEX(...) AT_DISPATCH_CASE_ALL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)

// A family of dtypes, and up to three more.
#define RG_AND0(family, type, name, ...) AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__))
#define RG_AND1(family, a, type, name, ...) \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__))
#define RG_AND2(family, a, b, type, name, ...)                                                           \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__) \
                                     AT_DISPATCH_CASE(b, __VA_ARGS__))
#define RG_AND3(family, a, b, c, type, name, ...)                                                        \
  AT_DISPATCH_SWITCH(type, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__) \
                                     AT_DISPATCH_CASE(b, __VA_ARGS__) AT_DISPATCH_CASE(c, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES(...) RG_AND0(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) RG_AND1(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) RG_AND2(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND3(...) RG_AND3(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) RG_AND0(FLOATING_TYPES_AND_HALF, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) RG_AND0(REDUCED_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_COMPLEX_TYPES(...) RG_AND0(COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(...) RG_AND0(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND1(...) RG_AND1(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(...) RG_AND2(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) RG_AND0(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES_AND(...) RG_AND1(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) RG_AND0(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) RG_AND1(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) RG_AND2(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND3(...) RG_AND3(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_HALF(...) RG_AND1(ALL_TYPES, ::at::ScalarType::Half, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX(...) RG_AND0(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND(...) RG_AND1(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2(...) RG_AND2(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND3(...) RG_AND3(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(type, name, ...)                                                      \
  AT_DISPATCH_SWITCH(type, name, AT_PRIVATE_CASE_TYPE_USING_HINT(::at::ScalarType::Int, index_t, __VA_ARGS__) \
                                     AT_PRIVATE_CASE_TYPE_USING_HINT(::at::ScalarType::Long, index_t, __VA_ARGS__))
