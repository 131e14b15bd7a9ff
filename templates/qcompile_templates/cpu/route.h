// From a router's logits to each token's experts and their weights. qcompile._graph.Routing states the rule.
#pragma once
#include "rows.h"

#define BARRED (-__builtin_inff())

typedef struct {
    int32_t expert;
    float weight;
    int32_t row;  // its place once the step's choices are sorted by expert
} ExpertChoice;

typedef struct {
    ExpertChoice *choices;
    float *scratch;  // for each token, three rows of `pitch`
    const float *logits;
    const float *bias;  // or null
    const int32_t *replaying, *positions;
    u8 *replay;  // this router's part of the first row
    i64 count, experts, chosen, pitch, softmax, normalize, groups, kept_groups, group_best, replay_rows, replay_pitch;
    double scale;
} Route;

// The first of the highest ratings, which is then barred. They hold no NaN, and are padded with BARRED.
OUTLINE int take_best(float *ratings, int count) {
    vf peaks = BARRED;
    for (int i = 0; i < count; i += LANES) peaks = larger(load(ratings + i), peaks);
    float peak = largest_of(peaks);
    vi places = count;
    for (int i = 0; i < count; i += LANES)
        places = __builtin_elementwise_min(places, (lane_numbers() + i) | (~(load(ratings + i) == peak) & INT32_MAX));
    int best = __builtin_reduce_min(places);
    ratings[best] = BARRED;
    return best;
}

static void bar_other_groups(const Route *a, float *ratings, float *of_groups) {
    int size = a->experts / a->groups;
    for (int i = 0; i < a->groups; i += LANES) store(of_groups + i, BARRED);
    for (int group = 0; group < a->groups; group++) {
        float best = LOWEST, second = LOWEST;
        for (int i = 0; i < size; i++) {
            float rating = ratings[group * size + i], lesser = rating < best ? rating : best;
            best = rating > best ? rating : best, second = lesser > second ? lesser : second;
        }
        float rating = a->group_best == 2 && size > 1 ? best + second : best;
        of_groups[group] = rating > LOWEST ? rating : LOWEST;
    }
    for (int i = 0; i < a->kept_groups; i++) take_best(of_groups, a->groups);
    for (int group = 0; group < a->groups; group++)
        if (of_groups[group] != BARRED)
            for (int i = 0; i < size; i++) ratings[group * size + i] = BARRED;
}

// Returns NaN if a logit is not finite, and otherwise zero.
static float find_scores(const Route *a, float *scores, float *ratings, const float *logits) {
    int experts = a->experts;
    vf peaks = LOWEST, faults = 0, totals = 0;
    for (int i = 0; i < experts; i += LANES) {
        faults += load_within(logits + i, experts - i) * 0.0f;
        peaks = larger(choose(lane_numbers() < experts - i, load(logits + i), LOWEST), peaks);
    }
    float peak = largest_of(peaks);
    for (int i = 0; i < experts; i += LANES) {
        vf power = exponential(a->softmax ? load(logits + i) - peak : -load(logits + i));
        store(scores + i, a->softmax ? power : 1.0f / (1.0f + power));
        totals += load_within(scores + i, experts - i);
    }
    float total = a->softmax ? sum_of(totals) : 1;
    for (int i = 0; i < experts; i += LANES) {
        vf score = load(scores + i) / total, rating = a->bias ? score + load(a->bias + i) : score;
        store(scores + i, score);
        store(ratings + i, choose(lane_numbers() < experts - i, larger(rating, LOWEST), BARRED));  // NaN is LOWEST
    }
    return sum_of(faults);
}

// qrun._plan describes the record.
static void replay(const Route *a, ExpertChoice *choices, const float *logits, int32_t *record) {
    for (i64 i = 0; i < a->chosen; i++) {
        record[a->chosen + i] = choices[i].expert;
        if ((uint32_t)record[i] < a->experts) choices[i].expert = record[i];
    }
    memcpy(record + 2 * a->chosen, logits, a->experts * sizeof(float));
}

// Whatever the logits hold, the experts are real ones. A fault travels on in the weights.
KERNEL route(const Route *a, i64 task) {
    EACH_ROW(token, task, a->count) {
        const float *logits = a->logits + token * a->pitch;
        float *scores = a->scratch + 3 * token * a->pitch, *ratings = scores + a->pitch, total = 0;
        ExpertChoice *choices = a->choices + token * a->chosen;
        float fault = find_scores(a, scores, ratings, logits);
        if (a->kept_groups < a->groups) bar_other_groups(a, ratings, ratings + a->pitch);
        for (i64 i = 0; i < a->chosen; i++) choices[i].expert = take_best(ratings, a->experts);
        if (*a->replaying && (uint32_t)a->positions[token] < a->replay_rows)
            replay(a, choices, logits, (int32_t *)(a->replay + a->positions[token] * a->replay_pitch));
        for (i64 i = 0; i < a->chosen; i++) total += scores[choices[i].expert];
        float divisor = a->normalize ? total + 1e-20f : 1, scale = a->scale;
        for (i64 i = 0; i < a->chosen; i++) choices[i].weight = scores[choices[i].expert] / divisor * scale + fault;
    }
}
