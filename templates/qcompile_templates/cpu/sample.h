// Choose one token from each row of logits. qrun._step.SAMPLING states the rule.
#pragma once
#include "vector.h"

#define NOT_FINITE (-1)

typedef struct {
    float temperature, top_p;
    int32_t top_k;
    uint32_t seed;
} Sampling;

typedef struct {
    int32_t *sampled;
    float *logits, *odds;  // odds is scratch, of the logits' shape
    const Sampling *sampling;
    i64 vocabulary, pitch;
} Sample;

// Maps floats to integers in the same order, and back.
INLINE int32_t ordered(int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; }
INLINE int32_t rank_of(float value) { return ordered(__builtin_bit_cast(int32_t, value)); }
INLINE float value_of(int32_t rank) { return __builtin_bit_cast(float, ordered(rank)); }

// The odds of the ids whose logit exceeds `bar`, and their number. Short float32 runs keep the sum accurate.
OUTLINE double odds_above(const float *logits, const float *odds, i64 size, float bar, i64 *count) {
    double total = 0;
    vi counts = 0;
    for (i64 run = 0; run < size; run += 32 * LANES) {
        vf sums = 0;
        for (i64 i = run, stop = smaller(run + 32 * LANES, size); i < stop; i += LANES) {
            vi above = load(logits + i) > bar;
            counts -= above;
            sums += choose(above, load(odds + i), 0.0f);
        }
        total += sum_of(sums);
    }
    *count = __builtin_reduce_add(counts);
    return total;
}

// Zero the odds of every id that has `most` better ones, or `share` of all the odds above it.
// Bisection finds the lowest logit that survives with no sort, and keeps ties together.
static void cut(const float *logits, float *odds, i64 size, float best, i64 most, float share) {
    i64 count, dropped = (i64)rank_of(LOWEST) - 1, kept = rank_of(best);
    double allowed = share * odds_above(logits, odds, size, -__builtin_inff(), &count);
    while (kept - dropped > 1) {
        i64 middle = dropped + (kept - dropped) / 2;
        double above = odds_above(logits, odds, size, value_of(middle), &count);
        if (count < most && (share >= 1 || above < allowed)) kept = middle;
        else dropped = middle;
    }
    for (i64 i = 0; i < size; i += LANES)
        store(odds + i, choose(load(logits + i) >= value_of(kept), load(odds + i), 0.0f));
}

// One round of SplitMix64, so that consecutive seeds give unrelated draws.
static double uniform(uint32_t seed) {
    uint64_t x = (seed + 1ull) * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return (i64)((x ^ x >> 31) >> 11) * 0x1p-53;
}

static int32_t draw(const float *odds, i64 size, uint32_t seed) {
    double total = 0;
    for (i64 i = 0; i < size; i += LANES) total += sum_of(load(odds + i));
    double target = uniform(seed) * total, passed = 0;
    i64 start = 0;
    for (double next; (next = passed + sum_of(load(odds + start))) <= target && next < total; start += LANES)
        passed = next;
    i64 chosen = start;
    for (i64 i = start; i < start + LANES && passed <= target; passed += odds[i++])
        if (odds[i] > 0) chosen = i;
    return chosen;
}

static int32_t choose_token(float *logits, float *odds, i64 vocabulary, i64 size, Sampling how) {
    for (i64 i = vocabulary; i < size; i++) logits[i] = LOWEST;
    vf highest = LOWEST;
    vi finite = -1;
    for (i64 i = 0; i < size; i += LANES) {
        highest = larger(load(logits + i), highest);
        finite &= load(logits + i) * 0.0f == 0.0f;
    }
    if (!__builtin_reduce_and(finite)) return NOT_FINITE;
    float best = largest_of(highest);
    if (!(how.temperature > 0)) {
        i64 id = 0;
        while (!__builtin_reduce_or(load(logits + id) == best)) id += LANES;
        while (logits[id] != best) id++;
        return id;
    }
    for (i64 i = 0; i < size; i += LANES) {
        vf gap = larger(load(logits + i) - best, LOWEST);
        store(odds + i, exponential(gap / how.temperature));
    }
    for (i64 i = vocabulary; i < size; i++) odds[i] = 0;
    if (how.top_k > 0) cut(logits, odds, size, best, how.top_k, 1);
    if (how.top_p < 1) cut(logits, odds, size, best, size, how.top_p);
    return draw(odds, size, how.seed);
}

KERNEL sample(const Sample *a, i64 row) {
    i64 start = row * a->pitch;
    a->sampled[row] = choose_token(a->logits + start, a->odds + start, a->vocabulary, a->pitch, a->sampling[row]);
}
