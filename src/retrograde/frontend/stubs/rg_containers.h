// libc++'s small containers, made callable on the device, also under the names `cuda::std` and `thrust`.
#pragma once
#pragma clang system_header

#pragma clang force_cuda_host_device begin
#include <array>
#include <initializer_list>
#include <tuple>
#include <utility>
#pragma clang force_cuda_host_device end
#include "rg_std.h"

namespace thrust { using std::get, std::make_pair, std::make_tuple, std::pair, std::swap, std::tie, std::tuple; }
