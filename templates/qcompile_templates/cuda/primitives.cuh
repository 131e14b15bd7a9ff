// The PTX that every kernel needs, and what stands in for it on older cards. Kernels use no other inline assembly
// than that of this file, tile_loads.cuh and hopper.cuh, so replacing the three lets them run on a host.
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
#if __CUDA_ARCH__ >= 900
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_previous_kernel() {}
#endif

#if __CUDA_ARCH__ >= 800
// No L2 cache hint: given one, NVRTC 12.9 can emit an illegal instruction here.
DEVICE void copy_async_16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

DEVICE u32 warp_largest(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 warp_least(u32 value) { return __reduce_min_sync(~0u, value); }
#else
// The copy is over when this returns, so only other warps hide its latency.
DEVICE void copy_async_16(void* to, const void* from) { *(uint4*)to = __ldcg((const uint4*)from); }
DEVICE void commit_copies() {}
template <int PENDING>
DEVICE void wait_for_copies() {}

DEVICE u32 warp_largest(u32 value) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) value = max(value, __shfl_xor_sync(~0u, value, mask));
  return value;
}
DEVICE u32 warp_least(u32 value) { return ~warp_largest(~value); }
#endif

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

#if __CUDA_ARCH__ >= 890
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
#else
// Moved into place, a code is an f16 that is 256 times too small. Packing has refused the codes that are NaN.
DEVICE u32 f16_from_e4m3(u32 bytes) {
  const u32 high = __byte_perm(bytes, 0, 0x1404);
  u32 pair = mask_or(high, 0x80008000, high >> 1 & 0x3f803f80);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
  return pair;
}
#endif

// Arithmetic on a pair of 16-bit floats in one register.
#define PAIR_FMA(type)                                                                                  \
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {                                                          \
    u32 pair;                                                                                           \
    asm("fma.rn." type "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));                     \
    return pair;                                                                                        \
  }
#define PAIR_ARITHMETIC(type)                                                                           \
  PAIR_FMA(type)                                                                                        \
  static DEVICE u32 pack(float low, float high) {                                                       \
    u32 pair;                                                                                           \
    asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));                        \
    return pair;                                                                                        \
  }                                                                                                     \
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                  \
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                \
  }

#if __CUDA_ARCH__ < 750
// Eight rows of an m16n8k16 product, from Volta's four m8n8k4 products. A lane of the larger one holds four columns
// of a row of A, and the same four of B. Lanes with the same four make one small product, and the results are summed.
DEVICE float2 mma_eight_rows(u32 a0, u32 a1, u32 b0, u32 b1) {
  const int lane = threadIdx.x % 32, giver = lane % 4 * 4 + lane / 16 * 16 + lane / 4 % 4;
  a0 = __shfl_sync(~0u, a0, giver), a1 = __shfl_sync(~0u, a1, giver);
  b0 = __shfl_sync(~0u, b0, giver), b1 = __shfl_sync(~0u, b1, giver);
  float d[8] = {};
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
  // d[i] is for row (lane & 1) + (i & 2) + lane / 16 * 4, and column (i & 5) + (lane & 2). At each exchange a lane
  // keeps half of its numbers, so lane & 8 comes to stand for i & 4, and lane & 4 for i & 2.
#pragma unroll
  for (int half = 4; half > 1; half /= 2)
#pragma unroll
    for (int i = 0; i < half; i++) {
      const bool upper = lane & 2 * half;
      d[i] = (upper ? d[i + half] : d[i]) + exchange(upper ? d[i] : d[i + half], 2 * half);
    }
  const int holder = (lane >> 2 & 1) | (lane & 1) << 1 | (lane >> 1 & 4) | (lane & 2) << 2 | (lane & 16);
  return {__shfl_sync(~0u, d[0], holder), __shfl_sync(~0u, d[1], holder)};
}

// Inlined, it makes a build nine times as long.
__device__ __noinline__ float4 mma_sixteen_rows(uint4 a, u32 b0, u32 b1) {
  const float2 top = mma_eight_rows(a.x, a.z, b0, b1), bottom = mma_eight_rows(a.y, a.w, b0, b1);
  return {top.x, top.y, bottom.x, bottom.y};
}
#endif

struct f16 {
#if __CUDA_ARCH__ >= 800
  PAIR_ARITHMETIC("f16")
#else
  PAIR_FMA("f16")
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  static DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 750
#pragma unroll
    for (int i = 0; i < 2; i++)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
#else
    const float4 product = mma_sixteen_rows({a[0], a[1], a[2], a[3]}, b0, b1);
    c[0] += product.x, c[1] += product.y, c[2] += product.z, c[3] += product.w;
#endif
  }
#endif
  static DEVICE float low(u32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(pair)));
    return value;
  }
  static DEVICE float high(u32 pair) { return low(pair >> 16); }
};

struct bf16 {
#if __CUDA_ARCH__ >= 800
  PAIR_ARITHMETIC("bf16")
#endif
  static DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
  static DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
};
