// Small helpers on top of the primitives.
#pragma once
#include "primitives.cuh"

// A kernel that spills registers is built again with more EASE, up to 4. Each level gives up some reading ahead,
// unrolling or resident blocks, and changes no result.
#ifndef EASE
#define EASE 0
#endif
constexpr __host__ __device__ int eased_blocks(int resident) { return EASE < 3 ? resident : EASE == 3 && resident > 2 ? resident * 3 / 4 : 1; }

#define MINUS_INFINITY __uint_as_float(0xff800000)

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every one of each LANES neighbouring lanes gets their combined value.
template <int LANES = 32, class T, class Combine>
DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) value = combine(value, exchange(value, mask));
  return value;
}

// The same for a block, whose number of warps is a power of two.
template <int THREADS, class T, class Combine>
DEVICE T across_block(T value, Combine combine) {
  __shared__ T of_warps[THREADS / 32];
  value = across_lanes(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<THREADS / 32>(of_warps[threadIdx.x % (THREADS / 32)], combine);
}

// Where a column of activations is stored. Decode steps reorder each 32 columns so that one 16-byte load
// gives a lane its part of two mma steps: columns 2t, 2t+1, 2t+8, 2t+9, ... go to 8t, 8t+1, 8t+2, 8t+3, ...
DEVICE int place(int column, bool lane_order) {
  return lane_order ? (column & ~30) | (column & 6) << 2 | (column & 24) >> 2 : column;
}

DEVICE u32 shift_left(u32 value, int by) { return by >= 0 ? value << by : value >> -by; }

// Two neighbouring numbers of a table of scales.
DEVICE float2 widen_f16(u32 bits) { return {f16::low(bits), f16::high(bits)}; }
DEVICE float2 widen_bf16(u32 bits) { return {bf16::low(bits), bf16::high(bits)}; }
DEVICE float2 widen_e4m3(u32 bits) { return widen_f16(f16_from_e4m3(bits)); }
DEVICE float2 widen_e8m0(u32 bits) {
  return {fmaxf(fabsf(__uint_as_float(bits << 23)), 0x1p-127f), fmaxf(__uint_as_float(bits >> 8 << 23), 0x1p-127f)};
}
// Integers go by way of an f16's mantissa, as the conversion instruction is slow.
DEVICE float2 widen_i8(u32 bits) { return widen_f16(f16::fma(__byte_perm(bits ^ 0x8080, 0x64, 0x4140), 0x3c003c00, 0xe480e480)); }
DEVICE float2 widen_u4(u32 bits) { return widen_f16(f16::fma(mask_or(bits * 0x1001, 0x000f000f, 0x64006400), 0x3c003c00, 0xe400e400)); }

template <class Half>
DEVICE u16 narrow(float value) { return u16(Half::pack(value, 0)); }

DEVICE float times_sigmoid(float x, float of) { return x * quick_inverse(1 + quick_exp2(of * -1.44269504f)); }
DEVICE float silu(float x) { return times_sigmoid(x, x); }
