// The integer dot product of a block: sum((code - middle) * activation), where middle is 2^(bits - 1).
// A lane is one weight row and holds a quad, four consecutive codes. Every instruction set gives the exact sum.
//
//     Dot dot = dot_start(bias, bits);            bias is -middle * sum(activations)
//     dot = dot_add(dot, codes, activations_of(quads, quad), quad, bits);        for each quad, in order
//     vi sums = dot_finish(dot, bias, bits);
#pragma once
#include "vector.h"

typedef VECTOR(int16_t, 2 * LANES) pairs;

// A quad of activations in every lane, or for sdot, which can pick a lane itself, among its neighbours.
INLINE vi activations_of(const int32_t *quads, int quad) {
#if defined(__ARM_FEATURE_DOTPROD)
    return *(const vi *)(quads + quad / LANES * LANES);
#else
    return quads[quad];
#endif
}

#if defined(__AVX512VNNI__)
typedef vi Dot;
INLINE Dot dot_start(int32_t bias, int bits) { return bias; }
INLINE Dot dot_add(Dot dot, vu codes, vi activations, int quad, int bits) {
    return (vi)__builtin_ia32_vpdpbusd512(dot, (bytes)codes, (bytes)activations);
}
INLINE vi dot_finish(Dot dot, int32_t bias, int bits) { return dot; }

#elif defined(__ARM_FEATURE_DOTPROD)
// sdot takes signed bytes. Narrower codes are such already, and those of 8 bits are centred in place of the bias.
typedef vi Dot;
INLINE Dot dot_start(int32_t bias, int bits) { return bits < 8 ? bias : 0; }
#define SDOT(lane) \
    if (quad % LANES == lane) __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(dot) : "w"(codes), "w"(activations))
INLINE Dot dot_add(Dot dot, vu codes, vi activations, int quad, int bits) {
    if (bits == 8) codes ^= 0x80808080;
    SDOT(0); SDOT(1); SDOT(2); SDOT(3);
    return dot;
}
INLINE vi dot_finish(Dot dot, int32_t bias, int bits) { return dot; }

#else
// Sums of two products gather in 16 bits for as many quads as cannot overflow them.
typedef struct {
    vi wide;
    pairs narrow;
} Dot;

#define CENTRES_CODES(bits) (bits > 6)  // unsigned codes this large overflow in a single quad

#if defined(__AVX2__)
INLINE vi widen_pairs(pairs p) { return (vi)__builtin_ia32_pmaddwd256(p, (pairs)1); }
INLINE pairs multiply_pairs(vu codes, vi activations, int bits) {
    if (!CENTRES_CODES(bits)) return (pairs)__builtin_ia32_pmaddubsw256((bytes)codes, (bytes)activations);
    bytes centred = (bytes)codes - (char)(1 << (bits - 1));
    bytes signed_activations = __builtin_ia32_psignb256((bytes)activations, centred);
    return (pairs)__builtin_ia32_pmaddubsw256(__builtin_ia32_psignb256(centred, centred), signed_activations);
}
#else
typedef VECTOR(uint16_t, 2 * LANES) unsigned_pairs;
INLINE vi widen_pairs(pairs p) { return ((vi)((vu)p << 16) >> 16) + ((vi)p >> 16); }
INLINE pairs multiply_pairs(vu codes, vi activations, int bits) {
    int16_t middle = CENTRES_CODES(bits) ? 1 << (bits - 1) : 0;
    pairs even = ((pairs)codes & 0xff) - middle, odd = (pairs)((unsigned_pairs)codes >> 8) - middle;
    return even * ((pairs)((unsigned_pairs)activations << 8) >> 8) + odd * ((pairs)activations >> 8);
}
#endif

// The bias comes last, so that it holds no register meanwhile.
INLINE Dot dot_start(int32_t bias, int bits) { return (Dot){0, 0}; }
INLINE Dot dot_add(Dot dot, vu codes, vi activations, int quad, int bits) {
    int quads_that_fit = bits <= 4 ? 8 : bits <= 6 ? 128 >> bits : 1;
    if (quad && quad % quads_that_fit == 0) dot = (Dot){dot.wide + widen_pairs(dot.narrow), 0};
    dot.narrow += multiply_pairs(codes, activations, bits);
#if defined(__x86_64__)
    __asm__ volatile("" : "+x"(dot.narrow));  // or the compiler reorders the sums, and spills most of them
#endif
    return dot;
}
INLINE vi dot_finish(Dot dot, int32_t bias, int bits) {
    return dot.wide + widen_pairs(dot.narrow) + (CENTRES_CODES(bits) ? 0 : bias);
}
#endif
