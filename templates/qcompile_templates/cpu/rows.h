// Kernels that work on one row of activations at a time. Rows are padded with zeros to whole vectors.
#pragma once
#include "vector.h"

// A task takes ROW_RUN rows, so a decode step has one task and wakes no thread.
#define EACH_ROW(row, task, count) \
    for (i64 row = task * ROW_RUN, stop = smaller(row + ROW_RUN, count); row < stop; row++)

OUTLINE float norm_factor(const float *row, i64 width, float epsilon) {
    vf squares = 0;
    for (i64 i = 0; i < width; i += LANES) squares = multiply_add(load(row + i), load(row + i), squares);
    float total = sum_of(squares);
    return 1.0f / __builtin_sqrtf(total / width + epsilon) + total * 0.0f;  // NaN, not zero, on overflow
}

// `weight` is padded like the row.
OUTLINE void normalize(float *to, const float *from, const float *weight, i64 width, float epsilon) {
    float factor = norm_factor(from, width, epsilon);
    for (i64 i = 0; i < width; i += LANES) store(to + i, load(from + i) * factor * load(weight + i));
}

// Every activation is gate * sigmoid(slope * gate + cubic * gate^3) * (up + shift), after clamping to the limit.
typedef struct {
    float limit, slope, cubic, shift;
} Activation;

INLINE vf activate(const Activation *f, vf gate, vf up) {
    gate = choose(gate > f->limit, f->limit, gate);
    up = choose(up > f->limit, f->limit, choose(up < -f->limit, -f->limit, up));
    return gate / (1.0f + exponential(-gate * multiply_add(gate * f->cubic, gate, f->slope))) * (up + f->shift);
}

typedef struct {
    float *output;
    const float *source, *weight;
    const int32_t *picked;  // the source row of each output row, or null
    i64 count, width, pitch;
    double epsilon;
} Norm;

KERNEL norm(const Norm *a, i64 task) {
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + (a->picked ? a->picked[row] : row) * a->pitch;
        normalize(a->output + row * a->pitch, from, a->weight, a->width, a->epsilon);
    }
}

#ifdef USES_norm_add
KERNEL norm_add(const Norm *a, i64 task) {
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + row * a->pitch;
        float *to = a->output + row * a->pitch, factor = norm_factor(from, a->width, a->epsilon);
        for (i64 i = 0; i < a->width; i += LANES)
            store(to + i, multiply_add(load(from + i) * factor, load(a->weight + i), load(to + i)));
    }
}
#endif

#ifdef USES_cap
typedef struct {
    float *rows;
    i64 width, pitch, run;  // a task takes `run` columns of one row
    double cap;
} Cap;

KERNEL cap(const Cap *a, i64 task, i64 row) {
    float *values = a->rows + row * a->pitch, limit = a->cap;
    for (i64 i = task * a->run, stop = smaller(i + a->run, a->width); i < stop; i += LANES)
        store(values + i, soft_cap(load_within(values + i, stop - i), limit));
}
#endif

#ifdef USES_permute
typedef struct {
    float *output;
    const float *source;
    const int32_t *order;
    i64 count, width, pitch, source_pitch;
} Permute;

KERNEL permute(const Permute *a, i64 task) {
    const int32_t *order = a->order;
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + row * a->source_pitch;
        float *to = a->output + row * a->pitch;
        for (i64 i = 0, width = a->width; i < width; i++) to[i] = order[i] < 0 ? 0 : from[order[i]];
    }
}
#endif

#ifdef USES_copy_columns
typedef struct {
    float *output;
    const float *source;  // null for zeros
    i64 count, width, output_pitch, source_pitch;
} CopyColumns;

KERNEL copy_columns(const CopyColumns *a, i64 task) {
    EACH_ROW(row, task, a->count) for (i64 i = 0; i < a->width; i += LANES) {
        vf values = 0;
        if (a->source) values = load(a->source + row * a->source_pitch + i);
        store_within(a->output + row * a->output_pitch + i, values, a->width - i);
    }
}
#endif

#ifdef USES_gate
typedef struct {
    float *output;
    const float *source;
    const Activation *activation;
    i64 count, times, width, output_pitch, source_pitch;  // each of the `count` tokens has `times` rows
} Gate;

KERNEL gate(const Gate *a, i64 task) {
    EACH_ROW(token, task, a->count) for (i64 row = token * a->times; row < (token + 1) * a->times; row++) {
        const float *from = a->source + row * a->source_pitch;
        for (i64 i = 0; i < a->width; i += LANES) {
            vf gated = activate(a->activation, load(from + i), load(from + a->width + i));
            store(a->output + row * a->output_pitch + i, choose(lane_numbers() < (int)(a->width - i), gated, 0.0f));
        }
    }
}
#endif

typedef struct {
    float *turns;  // for each token, all the cosines and then all the sines
    const float *frequencies, *long_frequencies;
    const int32_t *positions, *long_ropes;  // the last is null if there are no long frequencies
    i64 count, frequency_count;
    double gain;
    const float *axes;  // null, or which of its three positions a token takes for each frequency, in a step with images
    const int32_t *places;
    i64 spliced;
} Angles;

// In double precision: at position 100,000 a float32 angle is already off by 0.004.
KERNEL angles(const Angles *a, i64 task) {
    const double full_turn = 6.283185307179586, rounder = 0x1.8p52;
    EACH_ROW(row, task, a->count) {
        float *cosines = a->turns + 2 * row * a->frequency_count, *sines = cosines + a->frequency_count;
        const float *frequencies = a->long_ropes && a->long_ropes[row] ? a->long_frequencies : a->frequencies;
        for (i64 i = 0; i < a->frequency_count; i++) {
            int axis = a->axes && a->spliced ? a->axes[i] : 0;
            double turns = (axis ? a->places[2 * row + axis - 1] : a->positions[row]) * (double)frequencies[i] * (1 / full_turn);
            double x = (turns - (turns + rounder - rounder)) * full_turn, cosine = 1, sine = 1;
            UNROLL for (int n = 20; n; n -= 2) {  // Taylor series, from the last term
                cosine = 1 - x * x * (1.0 / (n * (n - 1))) * cosine;
                sine = 1 - x * x * (1.0 / (n * (n + 1))) * sine;
            }
            cosines[i] = cosine * a->gain, sines[i] = x * sine * a->gain;
        }
    }
}
