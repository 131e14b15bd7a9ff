// What comes before and after `sample` for rows that ask for more. qrun._choices states the rules.
#pragma once
#include "sample.h"

enum { PENALIZED = 1, BIASED = 2, BANS = 4, COUNTS = 8, MASKED = 16, MIN_P = 32, ADJUSTED = 63, SCORED = 64, GIVEN = 128 };
enum { IS_STOP = 1, IN_PROMPT = 2, ONCE_IN_REPLY = 4, MOST_LOGPROBS = 20 };

#define BARRED LOWEST
#define LOWEST_ALLOWED (-0x1p127f)

typedef struct {
    int32_t flags, tally, last, mask, listed, given;
    float repetition, frequency, presence, reach;
} Choice;

typedef struct {
    int32_t listed;
    float chosen;
    int32_t ids[MOST_LOGPROBS];
    float logprobs[MOST_LOGPROBS];
} Scores;

typedef struct {
    float *logits, *unadjusted;
    int32_t *tallies;
    const uint32_t *masks;
    const Choice *choices;
    i64 vocabulary, pitch;
} Adjust;

typedef struct {
    Scores *scores;
    const float *logits, *unadjusted;
    const int32_t *sampled;
    const Choice *choices;
    i64 vocabulary, pitch;
} Score;

KERNEL adjust(const Adjust *a, i64 row) {
    const Choice c = a->choices[row];
    if (!(c.flags & ADJUSTED)) return;
    const i64 vocabulary = a->vocabulary;
    float *logits = a->logits + row * a->pitch, *unadjusted = a->unadjusted + row * a->pitch;
    int32_t *tallies = a->tallies + 2 * c.tally * a->pitch;
    const float *biases = (const float *)tallies + a->pitch;
    const uint32_t *mask = a->masks + c.mask * ((vocabulary + 31) / 32);
    if (c.flags & COUNTS) tallies[c.last] += ONCE_IN_REPLY;

    vf highest = BARRED;
    for (i64 i = 0; i < vocabulary; i += LANES) {
        const vf raw = load(logits + i);
        const vi tally = c.flags & (PENALIZED | BANS) ? *(const vi *)(tallies + i) : (vi)0;
        if (c.flags & SCORED) store(unadjusted + i, raw);
        vf x = c.flags & BIASED ? raw + load(biases + i) : raw;
        if (c.flags & PENALIZED && __builtin_reduce_or(tally)) {
            const vi count = tally / ONCE_IN_REPLY;
            x = choose(tally >= IN_PROMPT, choose(x > 0.0f, x / c.repetition, x * c.repetition), x);
            x = choose(count > 0, x - c.frequency * CONVERT(count, vf) - c.presence, x);
        }
        x = -larger(-larger(x, LOWEST_ALLOWED), LOWEST);
        vi allowed = lane_numbers() < (int)(vocabulary - i);
        if (c.flags & BANS) allowed &= (tally & IS_STOP) == 0;
        if (c.flags & MASKED) allowed &= ((vi)(int32_t)(mask[i / 32] >> i % 32) >> lane_numbers() & 1) != 0;
        x = choose(allowed, x, BARRED);
        highest = larger(x, highest);
        store(logits + i, x + raw * 0.0f);  // what was not finite is now NaN, for `sample` to find
    }

    const float best = largest_of(highest), least = best - c.reach;
    if (best == BARRED) logits[0] = __builtin_nanf("");
    if (c.flags & MIN_P)
        for (i64 i = 0; i < vocabulary; i += LANES)
            store(logits + i, choose(load(logits + i) < least, BARRED, load(logits + i)));
}

// Leaves the best logits in `logprobs`. There is always one, so that it can be subtracted.
static void list_best(Scores *scores, const float *logits, i64 vocabulary, int wanted) {
    float *best = scores->logprobs;
    for (int rank = 0; rank < wanted; rank++) best[rank] = -__builtin_inff();
    for (i64 i = 0; i < vocabulary; i += LANES) {
        if (!__builtin_reduce_or(load(logits + i) > best[wanted - 1])) continue;
        for (i64 id = i; id < smaller(i + LANES, vocabulary); id++) {
            int rank = wanted - 1;
            if (logits[id] <= best[rank]) continue;
            for (; rank && logits[id] > best[rank - 1]; rank--)
                best[rank] = best[rank - 1], scores->ids[rank] = scores->ids[rank - 1];
            best[rank] = logits[id], scores->ids[rank] = id;
        }
    }
}

// For x of 1 or more: whole factors of two, and then the series of 2 atanh((x - 1) / (x + 1)).
static double logarithm(double x) {
    double result = 0;
    for (; x > 2; x /= 2) result += 0.6931471805599453;
    const double ratio = (x - 1) / (x + 1);
    double power = 2 * ratio;
    for (int odd = 1; odd < 24; odd += 2, power *= ratio * ratio) result += power / odd;
    return result;
}

INLINE float not_below_lowest(double x) { return x > LOWEST ? x : LOWEST; }

KERNEL score(const Score *a, i64 row) {
    const Choice c = a->choices[row];
    Scores *scores = a->scores + row;
    scores->listed = -1;
    if (!(c.flags & SCORED) || a->sampled[row] == NOT_FINITE) return;
    const float *logits = (c.flags & ADJUSTED ? a->unadjusted : a->logits) + row * a->pitch;
    scores->listed = smaller(c.listed, a->vocabulary);
    list_best(scores, logits, a->vocabulary, greater(scores->listed, 1));

    const float best = scores->logprobs[0];
    double total = 0;
    for (i64 run = 0; run < a->vocabulary; run += 32 * LANES) {
        vf sums = 0;
        for (i64 i = run, stop = smaller(run + 32 * LANES, a->vocabulary); i < stop; i += LANES)
            sums += choose(lane_numbers() < (int)(stop - i), exponential(load(logits + i) - best), 0.0f);
        total += sum_of(sums);
    }
    const double log_total = logarithm(total);
    scores->chosen = not_below_lowest((double)logits[c.flags & GIVEN ? c.given : a->sampled[row]] - best - log_total);
    for (int rank = 0; rank < scores->listed; rank++)
        scores->logprobs[rank] = not_below_lowest((double)scores->logprobs[rank] - best - log_total);
}
