// Kernels that work on one row of activations at a time. Rows are padded with zeros to whole vectors.
#pragma once
#include "vector.h"

// A task takes ROW_RUN rows, so a decode step has one task and wakes no thread.
#define EACH_ROW(row, task, count) \
    for (i64 row = task * ROW_RUN, stop = smaller(row + ROW_RUN, count); row < stop; row++)

// `weight` is padded like the row.
OUTLINE void normalize(float *to, const float *from, const float *weight, i64 width, float epsilon) {
    vf squares = 0;
    for (i64 i = 0; i < width; i += LANES) squares = multiply_add(load(from + i), load(from + i), squares);
    float total = sum_of(squares);
    float factor = 1.0f / __builtin_sqrtf(total / width + epsilon) + total * 0.0f;  // NaN, not zero, on overflow
    for (i64 i = 0; i < width; i += LANES) store(to + i, load(from + i) * factor * load(weight + i));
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

typedef struct {
    float *output;
    const float *source;
    const int32_t *order;
    i64 count, width, pitch;
} Permute;

KERNEL permute(const Permute *a, i64 task) {
    const int32_t *order = a->order;
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + row * a->pitch;
        float *to = a->output + row * a->pitch;
        for (i64 i = 0, width = a->width; i < width; i++) to[i] = from[order[i]];
    }
}

typedef struct {
    float *output;
    const float *source;
    i64 count, width, output_pitch, source_pitch;
} Gate;

KERNEL gate(const Gate *a, i64 task) {
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + row * a->source_pitch;
        for (i64 i = 0; i < a->width; i += LANES) {
            vf gated = silu(load(from + i)) * load(from + a->width + i);
            store(a->output + row * a->output_pitch + i, choose(lane_numbers() < (int)(a->width - i), gated, 0.0f));
        }
    }
}

typedef struct {
    float *turns;  // for each token, all the cosines and then all the sines
    const float *frequencies;
    const int32_t *positions;
    i64 count, frequency_count;
} Angles;

// In double precision: at position 100,000 a float32 angle is already off by 0.004.
KERNEL angles(const Angles *a, i64 task) {
    const double full_turn = 6.283185307179586, rounder = 0x1.8p52;
    EACH_ROW(row, task, a->count) {
        float *cosines = a->turns + 2 * row * a->frequency_count, *sines = cosines + a->frequency_count;
        for (i64 i = 0; i < a->frequency_count; i++) {
            double turns = a->positions[row] * (double)a->frequencies[i] * (1 / full_turn);
            double x = (turns - (turns + rounder - rounder)) * full_turn, cosine = 1, sine = 1;
            UNROLL for (int n = 20; n; n -= 2) {  // Taylor series, from the last term
                cosine = 1 - x * x * (1.0 / (n * (n - 1))) * cosine;
                sine = 1 - x * x * (1.0 / (n * (n + 1))) * sine;
            }
            cosines[i] = cosine, sines[i] = x * sine;
        }
    }
}
