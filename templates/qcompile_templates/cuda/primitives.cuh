// The PTX that every kernel needs. Kernels use no other inline assembly than this file's and hopper.cuh's,
// so replacing the two headers lets them run on a host.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__

DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_bytes[];
  return dynamic_bytes;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Programmatic dependent launch. Before the wait, a kernel may read weights and the step's inputs, and
// write nothing. Every kernel must wait, or the one after it would race with the one before.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// No L2 cache hint: given one, NVRTC 12.9 can emit an illegal instruction here.
DEVICE void copy_async_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void add_in_place(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value));
}

DEVICE float exchange(float value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
DEVICE int exchange(int value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }

// One instruction. Results below 2^-126 are zero.
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same for 1 / x.
DEVICE float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// (value & mask) | bits in one instruction; given two constants, the compiler would use two.
DEVICE u32 mask_or(u32 value, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}
DEVICE u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(where_set), "r"(mask), "r"(elsewhere));
  return result;
}

// The two E4M3 numbers in the low half.
DEVICE u32 f16_from_e4m3(u32 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bytes)));
  return pair;
}

// The nearest finite E4M3 numbers, in the low half.
DEVICE u32 e4m3_from(float low, float high) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}

// Arithmetic on a pair of 16-bit floats in one register.
#define PAIR_ARITHMETIC(type)                                                                           \
  static DEVICE u32 pack(float low, float high) {                                                       \
    u32 pair;                                                                                           \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                        \
    return pair;                                                                                        \
  }                                                                                                     \
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {                                                          \
    u32 pair;                                                                                           \
    asm("fma.rn." type "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));                     \
    return pair;                                                                                        \
  }                                                                                                     \
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                  \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                \
  }

struct f16 {
  PAIR_ARITHMETIC("f16")
  static DEVICE float low(u32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair)));
    return value;
  }
  static DEVICE float high(u32 pair) { return low(pair >> 16); }
};

struct bf16 {
  PAIR_ARITHMETIC("bf16")
  static DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
  static DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
};
