// What attention of every shape shares.
//
// A page holds, for each key head, keys as [dimension][token] and then values as [token][dimension], so both
// products multiply a broadcast number by a vector. Keys are taken in spans that start at multiples of SPAN,
// which makes a query's arithmetic the same whichever other queries come with it.
//
// Segments of keys are dealt in turn to a few streams. Each stream has a softmax of its own, and they are merged in
// order. So threads can share one token's keys in decode, and get the bits that one thread gets in prefill.
#pragma once
#include "decode.h"
#include "rows.h"

#define SPAN 64
#define SPAN_PAGES (SPAN / PAGE_TOKENS)
#define PASS 48  // queries that share one reading of the cache
#define MOST_SPLIT 16  // tokens of a sequence whose streams are tasks of their own

typedef struct {
    float *output;
    const float *source, *turns;
    u8 *cache;
    i64 output_pitch, source_pitch;
    double scale;
    const float *head_weight;  // of the norm on the heads that this kernel prepares, or null
    double epsilon;
    const float *sinks;  // or null
    i64 window, gated;
    double cap;
    const int32_t *slots, *page_starts, *pages, *lengths, *starts;
    i64 count, sequences;
    u8 *partials;  // for each token, the results of its streams; null if none is ever split
    i64 partial_bytes;
    const int32_t *sights;  // null unless an image's tokens see each other
    i64 spliced;
    double key_scale, value_scale;  // zero unless the cache is E4M3
} Attend;

// The running softmax of one query.
typedef struct {
    vf totals;
    float highest;
    float rescale;  // for what was gathered before the latest span
    int32_t oldest, length;  // it sees the keys from the one up to the other
} Softmax;
_Static_assert(sizeof(Softmax) <= SOFTMAX_FLOATS * sizeof(float), "the plan leaves this much room for one");

// The table has the pages from that of key `oldest` to that of key `length` - 1, and perhaps no others.
typedef struct {
    const int32_t *table;
    int group, oldest, length;
    int start, next;  // of this span, and of the one that this thread is likely to want next
} Span;

// Keys outside the table are replaced by the nearest one in it.
INLINE i64 slot_of(Span span, int key) {
    unsigned nearest = greater(smaller(key, span.length - 1), span.oldest);
    return (i64)span.table[nearest / PAGE_TOKENS] * PAGE_TOKENS + nearest % PAGE_TOKENS;
}

INLINE int oldest_key(const Attend *a, i64 token) { return a->window ? greater(a->lengths[token] - a->window, 0) : 0; }

// The window limits only how far back a token sees, even within its own image.
INLINE int end_of_keys(const Attend *a, i64 token) {
    return a->sights && a->spliced ? a->sights[token] : a->lengths[token];
}

// The start of a stream's first span that has a key from `oldest` on.
INLINE int first_span(int oldest, int stream, int streams) {
    int segment = oldest / SEGMENT, ahead = (stream + streams - segment % streams) % streams;
    return ahead ? (segment + ahead) * SEGMENT : oldest / SPAN * SPAN;
}

INLINE int next_span(int start, int streams) {
    return start + SPAN + ((start + SPAN) % SEGMENT ? 0 : (streams - 1) * SEGMENT);
}

INLINE void *partials_of(const Attend *a, i64 token) { return a->partials + token * a->partial_bytes; }

// A sink is a score that has been seen already.
OUTLINE void restart(Softmax *softmax, float *result, int size, float sink) {
    softmax->totals = 0.0f, softmax->highest = LOWEST;
    if (sink > LOWEST) softmax->totals[0] = 1, softmax->highest = sink;
    for (int i = 0; i < size; i += LANES) store(result + i, 0.0f);
}

// A stream that has seen nothing changes no bit.
OUTLINE void merge(Softmax *softmax, float *result, const Softmax *other, const float *partial, int size) {
    float highest = other->highest > softmax->highest ? other->highest : softmax->highest;
    vf kept = exponential(softmax->highest - highest), added = exponential(other->highest - highest);
    softmax->totals = multiply_add(other->totals, added, softmax->totals * kept), softmax->highest = highest;
    for (int i = 0; i < size; i += LANES)
        store(result + i, multiply_add(load(partial + i), added, load(result + i) * kept));
}

INLINE void copy_head(float *to, const float *from, int size, int padded) {
    for (int i = 0; i + LANES <= size; i += LANES) store(to + i, load(from + i));
    for (int i = size / LANES * LANES; i < padded; i++) to[i] = i < size ? from[i] : 0;
}

// An E4M3 cache is read as its values over SHRINK, and the code for NaN as a number. So that readers need not test
// every code, a token with a NaN anywhere in its key or value also has one as the first element of its key.
#define SHRINK 256
#define NAN_CODE 0x7f
#ifdef USES_fp8_cache
// Rounds to the nearest even and saturates. Returns whether anything was not finite, which becomes NAN_CODE.
OUTLINE int round_to_e4m3(u8 *to, const float *from, int size, float scale) {
    vf faults = 0;
    for (int i = 0; i < size; i += LANES) {
        vf value = load(from + i), fault = value - value, magnitude = (vf)((vu)(value / scale) & 0x7fffffff);
        vu bits = (vu)choose(magnitude < 448.0f, magnitude, 448.0f);
        vu normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
        vu subnormal = (vu)(magnitude + 0x1p14f) & 15;  // the last bit of 2^14 is worth 2^-9
        vu code = (vu)choose(magnitude < 0x1p-6f, (vf)subnormal, (vf)normal) | (vu)value >> 31 << 7;
        *(vu8 *)(to + i) = CONVERT((vu)choose(fault == 0.0f, (vf)code, (vf)(vu)NAN_CODE), vu8);
        faults += fault;
    }
    return sum_of(faults) != 0;
}

// Vector `v` of a tile's row. AVX2 shifts the codes of two at once, which the compiler then shares between them.
INLINE vf load_tile_e4m3(const u8 *from, int v) {
#if LANES == 8
    typedef VECTOR(int8_t, 16) codes;
    typedef VECTOR(uint16_t, 16) halves;
    halves both = (halves)CONVERT(*(const codes *)(from - v % 2 * LANES), VECTOR(int16_t, 16)) << 7 & 0xbf80;
    __asm__("" : "+x"(both));
    return widen_f16(v % 2 ? both.hi : both.lo);
#else
    return load_small_e4m3(from);
#endif
}

// NaN where a key starts with NAN_CODE, and zero elsewhere.
INLINE vf faults_of(const u8 *firsts) {
    return choose(load_small_e4m3(firsts) > 448.0f / SHRINK, __builtin_nanf(""), 0.0f);
}

// Each is exact. `ahead` is fetched meanwhile. `run` divides `size`, and is at most a line.
#define WIDEN_TO(type, convert) \
    INLINE void widen_to_##type(type *to, const u8 *from, const u8 *ahead, int size, int run) { \
        for (int left = 0; left < size; left += run) { \
            __builtin_prefetch(ahead + left); \
            UNROLL for (int i = left; i < left + run; i += LANES) convert; \
        } \
    }
WIDEN_TO(f16, *(vu16 *)(to + i) = (vu16)CONVERT(*(const vi8 *)(from + i), vi16) << 7 & 0xbf80)
WIDEN_TO(bf16, *(vu16 *)(to + i) = CONVERT((vu)load_small_e4m3(from + i) >> 16, vu16))
WIDEN_TO(f32, store(to + i, load_small_e4m3(from + i)))
#endif

// Copies a query or key head, norms it and rotates it.
INLINE void prepare_head(const Attend *a, float *to, const float *from, i64 token, int size, int padded, int turned) {
    copy_head(to, from, size, padded);
    if (a->head_weight) normalize(to, to, a->head_weight, size, a->epsilon);
    const float *cosines = a->turns + 2 * token * turned, *sines = cosines + turned;
    for (int i = 0; i + LANES <= turned; i += LANES) {
        vf x = load(to + i), y = load(to + turned + i);
        store(to + i, x * load(cosines + i) - y * load(sines + i));
        store(to + turned + i, y * load(cosines + i) + x * load(sines + i));
    }
    for (int i = turned / LANES * LANES; i < turned; i++) {
        float x = to[i], y = to[turned + i];
        to[i] = x * cosines[i] - y * sines[i];
        to[turned + i] = y * cosines[i] + x * sines[i];
    }
}

// Turns the scores of the span that starts at key `start` into unnormalized probabilities.
OUTLINE void soften(const Attend *a, Softmax *softmax, float scores[][SPAN], int queries, int start) {
    float scale = a->key_scale ? a->scale * a->key_scale * SHRINK : a->scale;
#ifdef USES_score_cap
    if (a->cap) {
        for (int i = 0; i < queries * SPAN; i += LANES)
            store((float *)scores + i, soft_cap(load((float *)scores + i) * scale, a->cap));
        scale = 1;
    }
#endif
    for (int q = 0; q < queries; q++, softmax++) {
        vf scaled[SPAN / LANES], peak = softmax->highest;
        UNROLL for (int v = 0; v < SPAN / LANES; v++) {
            vf score = load(scores[q] + v * LANES);
            scaled[v] = multiply_add(score, scale, score - score);  // an overflowed key gives NaN, not a zero weight
        }
        if (start < softmax->oldest || start + SPAN > softmax->length) {
            vu past_oldest = (vu)(lane_numbers() + (start - softmax->oldest));  // earlier keys wrap around
            uint32_t seen = softmax->length - softmax->oldest;
            UNROLL for (int v = 0; v < SPAN / LANES; v++)
                scaled[v] = choose(past_oldest + v * LANES < seen, scaled[v], -__builtin_inff());
        }
        UNROLL for (int v = 0; v < SPAN / LANES; v++) peak = larger(scaled[v], peak);
        float highest = largest_of(peak);
        vf rescale = exponential(softmax->highest - highest), totals = softmax->totals * rescale;
        UNROLL for (int v = 0; v < SPAN / LANES; v++) {
            vf odds = exponential(scaled[v] - highest);
            store(scores[q] + v * LANES, odds);
            totals += odds;
        }
        softmax->totals = totals, softmax->highest = highest, softmax->rescale = rescale[0];
    }
}

// `gates` is null, or has a number for each element.
INLINE void write_head(const Attend *a, float *to, const float *result, const Softmax *softmax, const float *gates,
        int size) {
    float inverse = (float)(a->value_scale ? a->value_scale * SHRINK : 1) / sum_of(softmax->totals);
    for (int i = 0; i < size; i += LANES) {
        vf value = load(result + i) * inverse;
        store_within(to + i, gates ? value * sigmoid(load(gates + i)) : value, size - i);
    }
}

INLINE int follows(const Attend *a, i64 token) {
    return token > 0 && token < a->count && a->page_starts[token] == a->page_starts[token - 1] &&
           a->lengths[token] == a->lengths[token - 1] + 1;
}

// Tokens are attended in runs that follow one another in the same page of the same sequence.
INLINE int continues_run(const Attend *a, i64 token) {
    return follows(a, token) && a->lengths[token - 1] % PAGE_TOKENS != 0;
}

// A sequence that brings a few tokens, which see over a segment, is one run, and its streams are tasks of their own.
// This gives its number of tokens, and 0 for any other sequence.
OUTLINE int split_tokens(const Attend *a, i64 sequence) {
    if (!a->partials || sequence >= smaller(a->sequences, a->count)) return 0;
    i64 first = (uint32_t)a->starts[sequence], stop = a->starts[sequence + 1];
    if (stop <= first || stop > smaller(first + MOST_SPLIT, a->count) || follows(a, first) || follows(a, stop)) return 0;
    for (i64 token = first + 1; token < stop; token++)
        if (!follows(a, token)) return 0;
    return a->lengths[stop - 1] - oldest_key(a, first) > SEGMENT ? stop - first : 0;
}
