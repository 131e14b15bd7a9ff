// The host's version of the kernels' primitives.cuh, and of the CUDA built-ins they use.
// Each instruction follows its description in the PTX manual.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE inline
#define __global__
#define __host__
#define __device__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };

extern "C" {
extern struct Index { u32 x, y, z; } threadIdx, blockIdx, gridDim;
extern u8 shared_bytes[];
extern int waited;
void yield_thread(), note_progress(), meet_block();
int meet_warp(), warp_phase();
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), exp2f(float), expf(float), logf(float);
float fabsf(float), tanhf(float), log1pf(float), sqrtf(float), ldexpf(float, int), rintf(float);
void sincosf(float, float*, float*);
}
#define __expf expf
#define __logf logf
#define __syncthreads meet_block
#define __syncwarp meet_warp

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline u32 umin(u32 a, u32 b) { return a < b ? a : b; }
inline u32 umax(u32 a, u32 b) { return a > b ? a : b; }
inline int atomicAdd(int* to, int value) { return (*to += value) - value; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }

inline u32 __byte_perm(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32((u64(b) << 32 | a) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline u32 __vabsdiffu4(u32 a, u32 b) {
  u32 result = 0;
  for (int at = 0; at < 32; at += 8) result |= u32(__builtin_abs(int(a >> at & 255) - int(b >> at & 255))) << at;
  return result;
}

// Every lane's value. Two tables alternate, as a fast lane may post again while a slow one still reads.
template <class T>
const T* from_all_lanes(const T& value) {
  static T posted[32][2][32];
  T* table = posted[threadIdx.x / 32][warp_phase() % 2];
  table[threadIdx.x % 32] = value;
  meet_warp();
  return table;
}

inline float __shfl_sync(u32, float value, int lane) { return from_all_lanes(value)[lane]; }
inline float exchange(float value, int lane_mask) { return from_all_lanes(value)[threadIdx.x % 32 ^ lane_mask]; }
inline int exchange(int value, int lane_mask) { return from_all_lanes(value)[threadIdx.x % 32 ^ lane_mask]; }
inline u32 warp_largest(u32 value) {
  const u32* all = from_all_lanes(value);
  for (int lane = 0; lane < 32; lane++) value = umax(value, all[lane]);
  return value;
}
inline u32 warp_least(u32 value) { return ~warp_largest(~value); }

inline u8* dynamic_shared() { return shared_bytes; }
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() { waited = 1; }
inline void prefetch_to_l2(const void*) {}
inline void add_in_place(float* to, float value) { *to += value; }
inline float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float quick_inverse(float x) { return fabsf(x) > 0x1p126f ? 0 : 1 / x; }
inline u32 mask_or(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }
inline u32 select_bits(u32 mask, u32 where_set, u32 elsewhere) { return (where_set & mask) | (elsewhere & ~mask); }

// A copy spoils its target at once and lands as late as it may, so reading too early or too late gives NaN.
struct CopyQueue {
  struct { uint4* to; uint4 data; u32 group; } copies[256];
  u32 issued, landed, groups;
};
inline CopyQueue copy_queues[1024];

inline void copy_async_16(void* to, const void* from) {
  CopyQueue& queue = copy_queues[threadIdx.x];
  queue.copies[queue.issued++ % 256] = {(uint4*)to, *(const uint4*)from, queue.groups};
  *(uint4*)to = {~0u, ~0u, ~0u, ~0u};
}
inline void commit_copies() { copy_queues[threadIdx.x].groups++; }
template <int PENDING>
void wait_for_copies() {
  CopyQueue& queue = copy_queues[threadIdx.x];
  for (; queue.landed < queue.issued && queue.copies[queue.landed % 256].group + PENDING < queue.groups; queue.landed++)
    *queue.copies[queue.landed % 256].to = queue.copies[queue.landed % 256].data;
}

template <int MANTISSA, int BIAS>
struct Half {
  static constexpr u32 INFINITE = (2 * BIAS + 1) << MANTISSA;

  static float compute(u32 bits) {
    const u32 size = bits & 0x7fff, exponent = size >> MANTISSA, fraction = size % (1 << MANTISSA);
    const float value = size > INFINITE ? __builtin_nanf("") : size == INFINITE ? __builtin_inff()
                      : ldexpf(fraction + (exponent ? 1 << MANTISSA : 0), max(exponent, 1) - BIAS - MANTISSA);
    return bits & 0x8000 ? -value : value;
  }
  static float low(u32 pair) {
    static float table[65536];
    if (table[1] == 0) for (u32 bits = 0; bits < 65536; bits++) table[bits] = compute(bits);
    return table[pair & 0xffff];
  }
  static float high(u32 pair) { return low(pair >> 16); }

  static u32 nearest(float value) {
    const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 31 << 15;
    if (value != value) return 0x7fff;
    if ((bits & 0x7fffffff) == 0x7f800000) return sign | INFINITE;
    const int exponent = max(int(bits >> 23 & 255) - 127, 1 - BIAS);
    const int steps = rintf(ldexpf(__builtin_fabsf(value), MANTISSA - exponent));
    return sign | min(((exponent + BIAS - 1) << MANTISSA) + steps, INFINITE);
  }
  static u32 pack(float first, float second) { return nearest(first) | nearest(second) << 16; }
  static u32 fma(u32 a, u32 b, u32 c) { return pack(fmaf(low(a), low(b), low(c)), fmaf(high(a), high(b), high(c))); }

  struct Fragments { float a[4][2], b[2][2]; };
  static const Fragments* share(const u32 (&a)[4], u32 b0, u32 b1) {
    Fragments mine = {{}, {{low(b0), high(b0)}, {low(b1), high(b1)}}};
    for (int i = 0; i < 4; i++) mine.a[i][0] = low(a[i]), mine.a[i][1] = high(a[i]);
    return from_all_lanes(mine);
  }
  static float a_at(const Fragments* all, int row, int k) { return all[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2][k % 2]; }

  __attribute__((noinline)) static void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const Fragments* all = share(a, b0, b1);
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; i++) {
      const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      for (int k = 0; k < 16; k++) c[i] += a_at(all, row, k) * all[column * 4 + k % 8 / 2].b[k / 8][k % 2];
    }
  }
};
typedef Half<10, 15> f16;
typedef Half<7, 127> bf16;

// Only cards from sm89 on read the two codes for NaN as that. Kernels can rely on neither way, so this has one of each.
inline u32 f16_from_e4m3(u32 bytes) {
  float values[2];
  for (int i = 0; i < 2; i++, bytes >>= 8) {
    const int exponent = bytes >> 3 & 15, mantissa = bytes & 7;
    values[i] = (bytes & 128 ? -1 : 1) * (exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9));
    if (u8(bytes) == 0xff) values[i] = __builtin_nanf("");
  }
  return f16::pack(values[0], values[1]);
}

inline u32 e4m3_from(float low, float high) {
  const auto nearest = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float size = fminf(fabsf(value), 448);
    const int exponent = max(int(__float_as_uint(size) >> 23) - 127, -6);
    return __float_as_uint(value) >> 31 << 7 | ((exponent + 6 << 3) + int(rintf(ldexpf(size, 3 - exponent))));
  };
  return nearest(low) | nearest(high) << 8;
}

// Calls a kernel with parameters as the driver gets them: an array of their addresses.
template <class T>
T parameter(void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}
template <class... Types>
void call(void (*kernel)(Types...), void** addresses) {
  struct InOrder { InOrder(void (*kernel)(Types...), Types... values) { kernel(values...); } };
  InOrder{kernel, parameter<Types>(*addresses++)...};
}
