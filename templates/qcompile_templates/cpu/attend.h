// What attention of every shape shares.
//
// A page holds, for each key head, keys as [dimension][token] and then values as [token][dimension], so both
// products multiply a broadcast number by a vector. Keys are taken in spans that start at multiples of SPAN,
// which makes a query's arithmetic the same whichever other queries come with it.
//
// Segments of keys are dealt in turn to a few streams. Each stream has a softmax of its own, and they are merged in
// order. So threads can share one token's keys in decode, and get the bits that one thread gets in prefill.
#pragma once
#include "rows.h"

#define SPAN 64
#define SPAN_PAGES (SPAN / PAGE_TOKENS)
#define PASS 48  // queries that share one reading of the cache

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
    u8 *partials;  // for each sequence, the results of its streams; null if none is ever split
    i64 partial_bytes;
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

// The start of a stream's first span that has a key from `oldest` on.
INLINE int first_span(int oldest, int stream, int streams) {
    int segment = oldest / SEGMENT, ahead = (stream + streams - segment % streams) % streams;
    return ahead ? (segment + ahead) * SEGMENT : oldest / SPAN * SPAN;
}

INLINE int next_span(int start, int streams) {
    return start + SPAN + ((start + SPAN) % SEGMENT ? 0 : (streams - 1) * SEGMENT);
}

INLINE void *partials_of(const Attend *a, i64 sequence) { return a->partials + sequence * a->partial_bytes; }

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
    float scale = a->scale;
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
INLINE void write_head(float *to, const float *result, const Softmax *softmax, const float *gates, int size) {
    float inverse = 1.0f / sum_of(softmax->totals);
    for (int i = 0; i < size; i += LANES) {
        vf value = load(result + i) * inverse;
        store_within(to + i, gates ? value * sigmoid(load(gates + i)) : value, size - i);
    }
}

// Tokens are attended in runs that follow one another in the same page of the same sequence.
INLINE int continues_run(const Attend *a, i64 token) {
    return token > 0 && token < a->count && a->page_starts[token] == a->page_starts[token - 1] &&
           a->lengths[token] == a->lengths[token - 1] + 1 && a->lengths[token - 1] % PAGE_TOKENS != 0;
}

// Whether a sequence's streams are tasks of their own: it has one token in this step, which sees over a segment.
INLINE int is_split(const Attend *a, i64 sequence) {
    if (!a->partials || sequence >= smaller(a->sequences, a->count)) return 0;
    uint32_t token = a->starts[sequence];
    return token < a->count && a->starts[sequence + 1] == token + 1 && !continues_run(a, token) &&
           !continues_run(a, token + 1) && a->lengths[token] - oldest_key(a, token) > SEGMENT;
}
