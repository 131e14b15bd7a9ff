// Attention among all the patches of an image.
//
// Each lane is a query. So both products multiply a broadcast number by a vector, a head of any size fills its
// vectors, and the softmax never sums across lanes. A first launch gathers each head's keys and values in one run.
#pragma once
#include "patches.h"

#define BAND (PATCH_TILE_VECTORS * LANES)  // the queries of one tile
#define PATCH_SPAN 96                      // keys at a time
_Static_assert(PATCH_QUERIES % BAND == 0 && PATCH_SPAN % PATCH_TILE_ROWS == 0, "tiles cover a task and a span");

typedef struct {
    float *turns;  // for each patch, all the cosines and then all the sines
    const float *frequencies;
    const PatchPlace *places;
    i64 count, frequency_count;
} PatchAngles;

KERNEL patch_angles(const PatchAngles *a, i64 task) {
    const double full_turn = 6.283185307179586, rounder = 0x1.8p52;
    const i64 half = 2 * a->frequency_count;
    EACH_ROW(row, task, a->count) for (i64 i = 0; i < half; i++) {
        int position = i < a->frequency_count ? a->places[row].row : a->places[row].column;
        double turns = position * (double)a->frequencies[i % a->frequency_count] * (1 / full_turn);
        double x = (turns - (turns + rounder - rounder)) * full_turn, cosine = 1, sine = 1;
        for (int n = 20; n; n -= 2) {  // Taylor series, from the last term
            cosine = 1 - x * x / (n * (n - 1)) * cosine;
            sine = 1 - x * x / (n * (n + 1)) * sine;
        }
        a->turns[2 * row * half + i] = cosine, a->turns[(2 * row + 1) * half + i] = x * sine;
    }
}

typedef struct {
    float *output;
    const float *source, *turns;  // the last is null if nothing turns
    float *gathered;              // [head][keys, values][count][size], and a tile's rows more that may be read
    i64 count, heads, size, output_pitch, source_pitch;
    double scale;
} PatchAttend;

// `head` counts through queries, keys and values.
OUTLINE void take_head(const PatchAttend *a, float *to, i64 patch, i64 head) {
    const int size = a->size, half = size / 2;
    const float *from = a->source + patch * a->source_pitch + head * size;
    if (!a->turns || head >= 2 * a->heads) {
        for (int i = 0; i < size; i += LANES) store_within(to + i, load(from + i), size - i);
        return;
    }
    const float *cosines = a->turns + patch * size, *sines = cosines + half;
    for (int i = 0; i < half; i += LANES) {
        vf x = load(from + i), y = load(from + half + i);
        store_within(to + i, x * load(cosines + i) - y * load(sines + i), half - i);
        store_within(to + half + i, y * load(cosines + i) + x * load(sines + i), half - i);
    }
}

KERNEL patch_gather(const PatchAttend *a, i64 task) {
    EACH_ROW(patch, task, a->count) for (i64 head = 0; head < a->heads; head++) {
        float *key = a->gathered + (2 * head * a->count + patch) * a->size;
        take_head(a, key, patch, a->heads + head);
        take_head(a, key + a->count * a->size, patch, 2 * a->heads + head);
    }
}

typedef vf BandRow[PATCH_TILE_VECTORS];  // a number for each query

typedef struct {
    BandRow highest, totals;
    BandRow rows[];  // the queries' elements, and then their results' in whole tiles
} Band;

// sums[r] += numbers[r * row_step + i * step] * vectors[i], over every i.
INLINE void patch_tile(BandRow *sums, const float *numbers, i64 row_step, i64 step, const BandRow *vectors, int depth) {
    enum { ROWS = PATCH_TILE_ROWS, VECTORS = PATCH_TILE_VECTORS };
    for (int i = 0; i < depth; i++, numbers += step)
        EACH_CELL(r, v) sums[r][v] = multiply_add(numbers[r * row_step], vectors[i][v], sums[r][v]);
}

// The last tile may reach past `keys`, but those scores are never used.
OUTLINE void attend_span(Band *band, const float *key, const float *value, int keys, int size) {
    enum { ROWS = PATCH_TILE_ROWS, VECTORS = PATCH_TILE_VECTORS };
    BandRow scores[PATCH_SPAN] ALIGNED, sums[ROWS], highest, rescale, totals;
    for (int first = 0; first < keys; first += ROWS) {
        EACH_CELL(r, v) sums[r][v] = 0.0f;
        patch_tile(sums, key + first * size, size, 1, band->rows, size);
        EACH_CELL(r, v) scores[first + r][v] = sums[r][v];
    }
    UNROLL for (int v = 0; v < VECTORS; v++) highest[v] = band->highest[v], totals[v] = 0.0f;
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) highest[v] = larger(scores[k][v], highest[v]);
    for (int k = 0; k < keys; k++)
        UNROLL for (int v = 0; v < VECTORS; v++) totals[v] += scores[k][v] = exponential(scores[k][v] - highest[v]);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        rescale[v] = exponential(band->highest[v] - highest[v]);
        band->totals[v] = multiply_add(band->totals[v], rescale[v], totals[v]), band->highest[v] = highest[v];
    }
    for (int first = 0; first < size; first += ROWS) {
        BandRow *results = band->rows + size + first;
        EACH_CELL(r, v) sums[r][v] = 0.0f;
        patch_tile(sums, value + first, 1, size, scores, keys);
        EACH_CELL(r, v) results[r][v] = multiply_add(results[r][v], rescale[v], sums[r][v]);
    }
}

// A task takes PATCH_QUERIES queries of one head, whose bands share each reading of a span.
KERNEL patch_attend(const PatchAttend *a, i64 task, i64 head) {
    BandRow room[PATCH_QUERIES / BAND * (2 + 2 * LARGEST_PATCH_HEAD + PATCH_TILE_ROWS)] ALIGNED;
    const int size = a->size, band_rows = 2 + 2 * size + PATCH_TILE_ROWS;
    const i64 first = task * PATCH_QUERIES, queries = smaller(PATCH_QUERIES, a->count - first);
    const int used = (queries + BAND - 1) / BAND * band_rows;
    for (int i = 0; i < used; i++)
        UNROLL for (int v = 0; v < PATCH_TILE_VECTORS; v++) room[i][v] = i % band_rows ? 0.0f : LOWEST;
    for (int q = 0; q < queries; q++) {
        float query[LARGEST_PATCH_HEAD], scale = a->scale;
        float *lane = (float *)((Band *)room[q / BAND * band_rows])->rows + q % BAND;
        take_head(a, query, first + q, head);
        for (int i = 0; i < size; i++) lane[i * BAND] = query[i] * scale;
    }
    const float *keys = a->gathered + 2 * head * a->count * size, *values = keys + a->count * size;
    for (i64 key = 0; key < a->count; key += PATCH_SPAN) {
        const int span = smaller(PATCH_SPAN, a->count - key);
        for (int i = 0; i < used; i += band_rows)
            attend_span((Band *)room[i], keys + key * size, values + key * size, span, size);
    }
    for (int q = 0; q < queries; q++) {
        const Band *band = (Band *)room[q / BAND * band_rows];
        const float *lane = (const float *)band->rows[size] + q % BAND;
        const float inverse = 1 / ((const float *)band->totals)[q % BAND];
        float *to = a->output + (first + q) * a->output_pitch + head * size;
        for (int i = 0; i < size; i++) to[i] = lane[i * BAND] * inverse;
    }
}
