// From stored bits to numbers: the types of scales, and lookups in tables of 16 levels.
#pragma once
#include "vector.h"

typedef VECTOR(int8_t, LANES) vi8;
typedef VECTOR(int16_t, LANES) vi16;

// The value over 256. Its fields move into a float16, because those widen at full speed even when subnormal.
INLINE vf load_small_e4m3(const u8 *from) {
    return widen_f16((vu16)CONVERT(*(const vi8 *)from, vi16) << 7 & 0xbf80);
}

// A column has a number for each row of a panel. These read a vector of them, from `row` on.
INLINE vf column_f32(const u8 *column, int row) { return load_f32((const f32 *)column + row); }
INLINE vf column_f16(const u8 *column, int row) { return load_f16((const f16 *)column + row); }
INLINE vf column_bf16(const u8 *column, int row) { return load_bf16((const bf16 *)column + row); }
INLINE vf column_e4m3(const u8 *column, int row) { return load_small_e4m3(column + row) * 256.0f; }
INLINE vf column_i8(const u8 *column, int row) { return CONVERT(CONVERT(*(const vi8 *)(column + row), vi), vf); }
INLINE vf column_u8(const u8 *column, int row) { return CONVERT(CONVERT(*(const vu8 *)(column + row), vi), vf); }
INLINE vf column_u4(const u8 *column, int row) {
    vi pairs = CONVERT(*(const vu8 *)(column + row % (PANEL / 2)), vi);
    return CONVERT(pairs >> row / (PANEL / 2) * 4 & 15, vf);
}
INLINE vf column_e8m0(const u8 *column, int row) {
    vi bits = CONVERT(*(const vu8 *)(column + row), vi) << 23;
    return (vf)__builtin_elementwise_max(bits, (vi)(1 << 22));  // 2^-127 is subnormal
}

// Replaces each byte, which is below 16. The table is repeated to the size of a vector.
#if defined(__AVX512VNNI__)
INLINE vu look_up_bytes(const u8 *table, vu codes) {
    return (vu)__builtin_ia32_pshufb512(*(const bytes *)table, (bytes)codes);
}
#elif defined(__AVX2__)
INLINE vu look_up_bytes(const u8 *table, vu codes) {
    return (vu)__builtin_ia32_pshufb256(*(const bytes *)table, (bytes)codes);
}
#elif defined(__aarch64__)
INLINE vu look_up_bytes(const u8 *table, vu codes) {
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(codes) : "w"(*(const vu *)table), "w"(codes));
    return codes;
}
#else
OUTLINE vu look_up_bytes(const u8 *table, vu codes) {
    vu found = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++)
        UNROLL for (int shift = 0; shift < 32; shift += 8)
            found[lane] |= (uint32_t)table[codes[lane] >> shift & 0xff] << shift;
    return found;
}
#endif

// Only the low four bits of each lane count.
INLINE vf look_up_floats(const float *table, vu codes) {
#if defined(__AVX512VNNI__)
    return __builtin_ia32_permvarsf512(load(table), (vi)codes);
#elif defined(__AVX2__)
    vf low = __builtin_ia32_permvarsf256(load(table), (vi)codes);
    vf high = __builtin_ia32_permvarsf256(load(table + LANES), (vi)codes);
    return __builtin_ia32_blendvps256(low, high, (vf)(codes << 28));
#else
    return (vf){table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
#endif
}

// What the headers say of the current block, for a vector of rows. The outer factors are already in the others.
typedef struct {
    vf scale, offset, outer_scale, outer_offset;
} Factors;
