// A vision tower's kernels that work on one patch at a time, and the one that puts its results among a step's tokens.
#pragma once
#include "rows.h"

typedef struct {
    int32_t row, column, rows, columns;
} PatchPlace;

typedef struct {
    float *output;
    i64 count, pitch;
    const float *spliced;
    const int32_t *splices;  // not to be read unless the step has some
    i64 any;
} Splice;

KERNEL splice(const Splice *a, i64 task) {
    if (!a->any) return;
    EACH_ROW(row, task, a->count) {
        if (a->splices[row] < 0) continue;
        const float *from = a->spliced + a->splices[row] * a->pitch;
        for (i64 i = 0; i < a->pitch; i += LANES) store(a->output + row * a->pitch + i, load(from + i));
    }
}

typedef struct {
    float *output;
    i64 count, pitch;
    const float *table;  // [side][side][pitch]
    const PatchPlace *places;
    i64 side;
} Place;

typedef struct {
    i64 low, high;
    float share;  // of the high one
} Taps;

// In integers, so that an image of the table's own size takes its rows exactly.
INLINE Taps taps_of(i64 index, i64 count, i64 side) {
    i64 steps = greater(count - 1, 1), low = index * (side - 1) / steps;
    return (Taps){low, smaller(low + 1, side - 1), (float)(index * (side - 1) - low * steps) / steps};
}

INLINE vf between(vf low, vf high, float share) { return multiply_add(high - low, share, low); }

KERNEL place(const Place *a, i64 task) {
    EACH_ROW(row, task, a->count) {
        PatchPlace at = a->places[row];
        Taps y = taps_of(at.row, at.rows, a->side), x = taps_of(at.column, at.columns, a->side);
        const float *upper = a->table + y.low * a->side * a->pitch, *lower = a->table + y.high * a->side * a->pitch;
        float *to = a->output + row * a->pitch;
        for (i64 i = 0, left = x.low * a->pitch, right = x.high * a->pitch; i < a->pitch; i += LANES) {
            vf above = between(load(upper + left + i), load(upper + right + i), x.share);
            vf below = between(load(lower + left + i), load(lower + right + i), x.share);
            store(to + i, load(to + i) + between(above, below, y.share));
        }
    }
}

typedef struct {
    float *output;
    const float *source, *weight, *bias;
    i64 count, width, output_pitch, source_pitch;
    i64 abreast;  // source rows to each row of the output
    double epsilon;
} LayerNorm;

KERNEL layer_norm(const LayerNorm *a, i64 task) {
    const int width = a->width;
    EACH_ROW(row, task, a->count) {
        const float *from = a->source + row * a->source_pitch;
        float *to = a->output + row / a->abreast * a->output_pitch + row % a->abreast * width;
        vf sums = 0, squares = 0;
        for (int i = 0; i < width; i += LANES) sums += load(from + i);
        float mean = sum_of(sums) / width;
        for (int i = 0; i < width; i += LANES) {
            vf centred = choose(lane_numbers() < width - i, load(from + i) - mean, 0.0f);
            squares = multiply_add(centred, centred, squares);
        }
        float total = sum_of(squares);
        float factor = 1.0f / __builtin_sqrtf(total / width + (float)a->epsilon) + total * 0.0f;  // as in norm_factor
        for (int i = 0; i < width; i += LANES) {
            vf normed = (load(from + i) - mean) * factor;
            store_within(to + i, multiply_add(normed, load(a->weight + i), load(a->bias + i)), width - i);
        }
    }
}

// The normal distribution's tail beyond |x| is exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.3 |x|), fitted to a
// relative error of 7e-8. Unlike 1 + erf, that does not cancel for negative x.
INLINE vf exact_gelu(vf x) {
    static const float terms[] = {0.037096834f, -0.16317695f,  0.216754703f, -0.0633842712f,
                                  0.133779875f, 0.0982989824f, 0.121019363f, 0.119611443f};
    vf t = 1.0f / multiply_add(larger(x, -x), 0.3f, 1.0f), series = terms[0];
    UNROLL for (int i = 1; i < 8; i++) series = multiply_add(series, t, terms[i]);
    vf tail = series * t * exponential(-0.5f * x * x);
    return x * choose(x > 0.0f, 1.0f - tail, tail);
}

typedef struct {
    float *output;
    i64 count, pitch;
    const float *source;
    const Activation *activation;  // null for the exact GELU
    double gain;
} ActivateRows;

KERNEL activate_rows(const ActivateRows *a, i64 task) {
    EACH_ROW(row, task, a->count) for (i64 i = row * a->pitch; i < (row + 1) * a->pitch; i += LANES) {
        vf x = load(a->source + i);
        store(a->output + i, (a->activation ? activate(a->activation, x, 1.0f) : exact_gelu(x)) * (float)a->gain);
    }
}

typedef struct {
    float *output;
    i64 count, pitch;
    const float *source;
    i64 patches;
} PoolPatches;

KERNEL pool_patches(const PoolPatches *a, i64 task) {
    EACH_ROW(row, task, a->count) for (i64 i = 0; i < a->pitch; i += LANES) {
        vf sums = 0;
        for (i64 patch = 0; patch < a->patches; patch++)
            sums += load(a->source + (row * a->patches + patch) * a->pitch + i);
        store(a->output + row * a->pitch + i, sums / (float)a->patches);
    }
}
