// The status word: how a kernel reports invalid input to the host. cudrv/runtime/status.py reads it.
#pragma once
#include "common/ptx.cuh"

constexpr i64 kMaxFaultValue = (1ll << 47) - 1;

// The word is in host memory: a 48-bit signed value above a 16-bit fault code, so that one store writes both.
__device__ inline void report_fault(u64* status, u32 code, i64 value) {
  value = max(-kMaxFaultValue, min(value, kMaxFaultValue));
  *static_cast<volatile u64*>(status) = static_cast<u64>(value) << 16 | code;
}
