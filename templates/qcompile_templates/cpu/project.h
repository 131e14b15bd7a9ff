// What the projections of all codecs share: their arguments, the walk over tiles, and the epilogues.
#pragma once
#include "rows.h"

typedef struct {
    float *output;
    const u8 *source;  // rows of floats, or of rounded blocks
    const int32_t *picked;  // the source row of each output row, or null
    const u8 *weight;
    const float *bias;  // padded to whole panels, or null
    const Activation *activation;  // for the gate epilogue
    i64 count, epilogue, output_width, output_pitch, source_bytes, blocks, panel_bytes;
    i64 prefetch, abreast, run;  // see schedule.py
    i64 panels, threads;  // needed only if some are read abreast
} Project;

typedef struct {
    float *output;
    const u8 *weight;
    const int32_t *tokens;
    i64 count, width, pitch, panel_bytes, first, rows;
    double scale;
} Embed;

// A token's row in the table. If another rank has it, this is negative and the output is zeros.
INLINE int table_row(const Embed *a, i64 row) {
    i64 token = a->tokens[row] - a->first;
    if (token >= 0 && token < a->rows) return token;
    for (i64 i = 0; i < a->width; i += LANES) store(a->output + row * a->pitch + i, 0.0f);
    return -1;
}

// Multiplies one panel by some rows of the source, from `first` on. Rows past the last repeat it.
// The tile of one row takes `abreast` panels, `apart` bytes from each other, and gives a row of sums for each.
typedef void Tile(const Project *a, const u8 *panel, i64 first, float sums[][PANEL], int abreast, i64 apart);

typedef struct {
    i64 most_rows;
    Tile *of[MOST_TILE_ROWS];  // the smallest that takes 1, 2, 3... rows
} Tiles;

INLINE const u8 *source_row(const Project *a, i64 row) {
    row = smaller(row, a->count - 1);
    return a->source + (a->picked ? a->picked[row] : row) * a->source_bytes;
}

// Into the second-level cache. Into the first, a Zen 4 decodes a quarter slower.
INLINE void prefetch_ahead(const u8 *weights, i64 ahead, int size) {
    if (ahead) UNROLL for (int i = 0; i < size; i += LINE) __builtin_prefetch(weights + ahead + i, 0, 2);
}

// The gate rows that feed a panel's outputs from `i` on. Their up rows are GATE_RUN further.
INLINE vf load_gated(const float *sums, int i) {
#if LANES > GATE_RUN
    typedef VECTOR(float, GATE_RUN) run;
    return __builtin_shufflevector(*(const run *)sums, *(const run *)(sums + 2 * GATE_RUN),
                                   0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#else
    return load(sums + i + i / GATE_RUN * GATE_RUN);
#endif
}

// Columns past the matrix's own belong to its neighbour, or are padding that must stay zero.
INLINE void write_row(float *to, const float *from, int size, i64 room, int adds) {
    if (room < size) {
        for (i64 i = 0; i < room; i++) to[i] = adds ? to[i] + from[i] : from[i];
        return;
    }
    UNROLL for (int i = 0; i < size; i += LANES) store(to + i, adds ? load(to + i) + load(from + i) : load(from + i));
}

static void finish(const Project *a, i64 panel, i64 row, float *sums) {
    float *to = a->output + row * a->output_pitch;
    if (a->bias) {
        const float *bias = a->bias + panel * PANEL;
        UNROLL for (int i = 0; i < PANEL; i += LANES) store(sums + i, load(sums + i) + load(bias + i));
    }
    if (a->epilogue == EPILOGUE_GATE) {
        float gated[PANEL / 2] ALIGNED;
        UNROLL for (int i = 0; i < PANEL / 2; i += LANES)
            store(gated + i, activate(a->activation, load_gated(sums, i), load_gated(sums + GATE_RUN, i)));
        write_row(to + panel * PANEL / 2, gated, PANEL / 2, a->output_width - panel * PANEL / 2, 0);
    } else {
        write_row(to + panel * PANEL, sums, PANEL, a->output_width - panel * PANEL, a->epilogue == EPILOGUE_ADD);
    }
}

// A panel times the rows from `row` up to `stop`.
OUTLINE void project_rows(const Project *a, i64 panel, i64 row, i64 stop, const Tiles *tiles) {
    float sums[MOST_TILE_ROWS][PANEL] ALIGNED;
    while (row < stop) {
        i64 rows = smaller(stop - row, tiles->most_rows);
        // A last tile of a row or two would only wait for its own sums, so it takes some from the one before.
        if (rows > 4 && stop - row > rows && stop - row <= rows + 2) rows -= 2;
        tiles->of[rows - 1](a, a->weight + panel * a->panel_bytes, row, sums, 1, 0);
        for (int i = 0; i < rows; i++) finish(a, panel, row++, sums[i]);
    }
}

// A core gets more from memory when it reads in several places at once. So a lone row takes a panel from each part
// of the matrix, and the next task goes on where each of them ends. The grid stays that of more rows, with idle tasks.
OUTLINE void project_abreast(const Project *a, uint32_t task, Tile *tile) {
    uint32_t parts = a->abreast, first = task / parts, part = ((uint32_t)a->panels + parts - 1) / parts;
    if (task % parts) return;
    float sums[MOST_ABREAST][PANEL] ALIGNED;
    int abreast = ((uint32_t)a->panels - first + part - 1) / part;
    tile(a, a->weight + first * a->panel_bytes, 0, sums, abreast, part * a->panel_bytes);
    for (int i = 0; i < abreast; i++) finish(a, first + i * part, 0, sums[i]);
}

// One task: a panel times up to a run of rows.
INLINE void project(const Project *a, i64 panel, i64 run, const Tiles *tiles) {
    if (a->count == 1 && a->abreast > 1) return project_abreast(a, panel, tiles->of[0]);
#if OWN_ABREAST > 1
    if (a->count == 1 && !a->abreast && a->panels >= OWN_ABREAST * LEAST_TASKS * a->threads) {
        if (panel % OWN_ABREAST) return;
        Project own = *a;
        own.prefetch = OWN_PREFETCH, own.abreast = OWN_ABREAST;
        return project_abreast(&own, panel, tiles->of[0]);
    }
#endif
    project_rows(a, panel, run * a->run, smaller((run + 1) * a->run, a->count), tiles);
}

// A matrix for each head, one after the other. Each has its own columns of the source and of the output.
typedef struct {
    Project first;
    i64 panels, source_step, output_step;  // from one head to the next; the steps are in floats
} ProjectHeads;

INLINE void project_heads(const ProjectHeads *a, i64 panel, i64 run, const Tiles *tiles) {
    Project own = a->first;
    i64 head = panel / a->panels;
    own.output += head * a->output_step;
    own.source += head * a->source_step * sizeof(float);
    own.weight += head * a->panels * own.panel_bytes;
    project(&own, panel % a->panels, run, tiles);
}
