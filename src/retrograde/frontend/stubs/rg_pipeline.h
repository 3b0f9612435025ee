// cuda_pipeline.h. Each copy is made at once, which leaves nothing to wait for.
#pragma once
#pragma clang system_header

RG_INTRINSIC void __pipeline_memcpy_async(void* to, const void* from, size_t size, size_t zeros = 0);
RG_FUNCTION void __pipeline_commit() {}
RG_FUNCTION void __pipeline_wait_prior(size_t) {}
