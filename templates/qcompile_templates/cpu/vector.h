// Vectors of the instruction set's own width, and the arithmetic that all kernels share.
// No C library is linked, and <immintrin.h> is left out because it takes longer to parse than our code to build.
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512VNNI__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define KERNEL __attribute__((visibility("default"))) void
#define UNROLL _Pragma("clang loop unroll(full)")
// Over a tile of registers, ROWS by VECTORS.
#define EACH_CELL(r, v) UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
#define ALIGNED __attribute__((aligned(64)))
#define LINE 64
#define LOWEST (-__FLT_MAX__)

typedef uint8_t u8;
typedef int64_t i64;
typedef uint16_t f16;
typedef uint16_t bf16;
typedef float f32;

// These may be read and written at any address, over data of any type.
#define VECTOR(type, count) type __attribute__((ext_vector_type(count), aligned(1), may_alias))
typedef VECTOR(float, LANES) vf;
typedef VECTOR(int32_t, LANES) vi;
typedef VECTOR(uint32_t, LANES) vu;
typedef VECTOR(uint16_t, LANES) vu16;
typedef VECTOR(_Float16, LANES) vf16;
typedef VECTOR(uint8_t, LANES) vu8;
typedef VECTOR(char, 4 * LANES) bytes;
#define CONVERT(value, type) __builtin_convertvector(value, type)

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 greater(i64 a, i64 b) { return a > b ? a : b; }
INLINE vf load(const float *from) { return *(const vf *)from; }
INLINE void store(float *to, vf value) { *(vf *)to = value; }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }

INLINE vi lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const vi *)numbers;
}

// For the end of a run of numbers that has neighbours: only `room` lanes count, and the others load as zero.
INLINE vf load_within(const float *from, int room) { return choose(lane_numbers() < room, load(from), 0.0f); }
INLINE void store_within(float *to, vf value, int room) {
    if (room >= LANES) return store(to, value);
    float lanes[LANES];
    store(lanes, value);
    for (int i = 0; i < room; i++) to[i] = lanes[i];
}

// The compiler is told to fuse nothing itself, so every tile shape rounds alike.
INLINE vf multiply_add(vf a, vf b, vf c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_elementwise_fma(a, b, c);
#else
    return a * b + c;
#endif
}

// Leaves `combine` of all lanes in the first one.
#if LANES == 16
#define FOLD(v, combine) \
    v = combine(v, v.s89abcdef89abcdef), v = combine(v, v.s4567456745674567), \
    v = combine(v, v.s2323232323232323), v = combine(v, v.s1111111111111111)
#elif LANES == 8
#define FOLD(v, combine) v = combine(v, v.s45674567), v = combine(v, v.s23232323), v = combine(v, v.s11111111)
#else
#define FOLD(v, combine) v = combine(v, v.s2323), v = combine(v, v.s1111)
#endif
INLINE vf plus(vf a, vf b) { return a + b; }
INLINE float sum_of(vf v) { return FOLD(v, plus), v[0]; }
INLINE float largest_of(vf v) { return FOLD(v, larger), v[0]; }

// Adding this leaves the nearest integer in a float's low bits. Unlike a cast, that is defined for NaN.
#define ROUNDER 0x1.8p23f

// Exactly zero below -64, which keeps slow subnormals out of later products. NaN stays NaN.
INLINE vf exponential(vf x) {
    x = choose(x > 88.0f, 88.0f, x);
    vf rounded = multiply_add(x, 1.44269504f, ROUNDER), n = rounded - ROUNDER;
    vf r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x));  // x - n ln 2, in two parts
    vf series = multiply_add(r, 1.0f / 720, 1.0f / 120);
    series = multiply_add(series, r, 1.0f / 24);
    series = multiply_add(series, r, 1.0f / 6);
    series = multiply_add(series, r, 0.5f);
    series = multiply_add(series, r, 1.0f);
    series = multiply_add(series, r, 1.0f);
    return choose(x < -64.0f, 0.0f, series * (vf)(((vu)rounded + 127) << 23));
}

INLINE vf sigmoid(vf x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE vf silu(vf x) { return x / (1.0f + exponential(-x)); }

// cap * tanh(x / cap), except that an infinity gives NaN instead of being hidden.
INLINE vf soft_cap(vf x, float cap) {
    vf y = x * (1.0f / cap), square = y * y;
    vf series = multiply_add(square, 62.0f / 2835, -17.0f / 315);  // near zero, where the other form cancels
    series = multiply_add(series, square, 2.0f / 15);
    series = multiply_add(series, square, -1.0f / 3);
    series = multiply_add(series, square, 1.0f);
    return choose(square < 0.0625f, x * series, cap - 2 * cap / (1.0f + exponential(y + y))) + (x - x);
}

INLINE vf load_f32(const f32 *from) { return load(from); }
INLINE void store_f32(f32 *to, vf value) { store(to, value); }

INLINE vf load_bf16(const bf16 *from) { return (vf)(CONVERT(*(const vu16 *)from, vu) << 16); }
INLINE void store_bf16(bf16 *to, vf value) {
    vu bits = (vu)value;
    vf nearest_even = (vf)(bits + 0x7fff + (bits >> 16 & 1));
    *(vu16 *)to = CONVERT((vu)choose(value == value, nearest_even, __builtin_nanf("")) >> 16, vu16);
}

#if defined(__F16C__) || defined(__aarch64__)
INLINE vf widen_f16(vu16 halves) { return CONVERT((vf16)halves, vf); }
INLINE void store_f16(f16 *to, vf value) { *(vf16 *)to = CONVERT(value, vf16); }
#else
INLINE vf widen_f16(vu16 halves) {
    vu bits = CONVERT(halves, vu);
    vi size = (vi)(bits & 0x7fff);
    vi normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
    return (vf)((vu)choose(size < 0x400, CONVERT(size, vf) * 0x1p-24f, (vf)normal) | (bits >> 15 << 31));
}
INLINE void store_f16(f16 *to, vf value) {
    vu size = (vu)value & 0x7fffffff;
    vu normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    vu subnormal = (vu)((vf)size + 0.5f) - 0x3f000000;  // the last bit of 0.5 is worth 2^-24
    vf bits = choose((vf)size < 0x1p-14f, (vf)subnormal, (vf)normal);
    bits = choose((vf)size < 0x1p16f, bits, (vf)(0x7c00 | ((value != value) & 0x200)));
    *(vu16 *)to = CONVERT((vu)bits | ((vu)value >> 31 << 15), vu16);
}
#endif
INLINE vf load_f16(const f16 *from) { return widen_f16(*(const vu16 *)from); }

// The compiler may turn a copy or an initializer into a call to these.
void *memcpy(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++) ((u8 *)to)[i] = ((const u8 *)from)[i];
    return to;
}
void *memset(void *to, int value, size_t size) {
    for (size_t i = 0; i < size; i++) ((u8 *)to)[i] = value;
    return to;
}
