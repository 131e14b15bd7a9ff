// Gated DeltaNet. Prefill and decode both take a sequence's tokens one at a time, so they round alike.
//
// Query, key and value heads are padded to `key_pitch` and `value_pitch` channels, and a channel is named by its place
// among those. A seat has the inputs of the last taps - 1 tokens, as [head][token][channel], and then the states.
// A state's columns do not affect each other, so it is kept in strips that each fit the first-level cache.
#pragma once
#include "rows.h"

#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
_Static_assert(DELTA_COLUMNS % STRIP == 0, "a padded value head is whole strips");

typedef struct {
    float *output;
    float *mixed;  // for each token, the heads after the convolution, then every decay, then every beta
    const float *source;
    const float *convolution;  // [head][tap][channel]
    const float *rates, *decay_bias, *norm;
    u8 *state;
    const int32_t *starts, *seats, *lengths, *forks;
    i64 forking;
    i64 key_heads, key_size, key_pitch, value_heads, value_size, value_pitch, head_pitch, taps, tiled;
    i64 output_pitch, mixed_pitch, source_pitch, seat_bytes;
    double epsilon;
} Delta;

INLINE i64 channels_of(const Delta *a) { return 2 * a->key_heads * a->key_pitch + a->value_heads * a->value_pitch; }
INLINE i64 gate_column(const Delta *a) { return 2 * a->key_heads * a->key_size + a->value_heads * a->value_size; }
INLINE float *seat_of(const Delta *a, i64 sequence) { return (float *)(a->state + a->seats[sequence] * a->seat_bytes); }

// Where a part of the sequence's seat is to be kept as it is after this token, if anywhere.
INLINE float *fork_of(const Delta *a, i64 sequence, i64 token, float *part) {
    if (!a->forking || a->forks[token] < 0) return 0;
    return (float *)((u8 *)part + (a->forks[token] - a->seats[sequence]) * a->seat_bytes);
}

INLINE void keep(float *to, const float *from, i64 size) {
    for (i64 i = 0; i < size; i += LANES) store(to + i, load(from + i));
}

INLINE void clear(float *to, i64 size) {
    for (i64 i = 0; i < size; i += LANES) store(to + i, 0.0f);
}

// max(x, 0) + log(1 + e), with e = exp(-|x|). The logarithm is 2 atanh(e / (2 + e)).
INLINE vf softplus(vf x) {
    vf e = exponential(-larger(x, -x)), s = e / (2.0f + e), series = 0;
    s = choose(s < 1e-18f, 0.0f, s);  // or its square would be subnormal
    UNROLL for (int n = 15; n > 0; n -= 2) series = multiply_add(series, s * s, 2.0f / n);
    return multiply_add(series, s, larger(x, 0.0f));
}

static void find_decays(const Delta *a, i64 first, i64 stop) {
    for (i64 token = first; token < stop; token++) {
        const float *betas = a->source + token * a->source_pitch + gate_column(a) + a->value_heads * a->value_size;
        float *to = a->mixed + token * a->mixed_pitch + channels_of(a);
        for (i64 h = 0; h < a->value_heads; h += LANES) {
            vf step = softplus(load(betas + a->value_heads + h) + load(a->decay_bias + h));
            store(to + h, exponential(-load(a->rates + h) * step));
            store(to + a->head_pitch + h, sigmoid(load(betas + h)));
        }
    }
}

// A task takes one query, key or value head of one sequence. One more finds the sequence's decays and betas.
KERNEL convolve(const Delta *a, i64 head, i64 sequence) {
    i64 first = a->starts[sequence], stop = a->starts[sequence + 1], taps = a->taps;
    i64 keyed = smaller(head, 2 * a->key_heads), valued = head - keyed, is_value = head >= 2 * a->key_heads;
    if (first == stop) return;
    if (valued == a->value_heads) return find_decays(a, first, stop);
    i64 size = is_value ? a->value_size : a->key_size, pitch = is_value ? a->value_pitch : a->key_pitch;
    i64 channel = keyed * a->key_pitch + valued * a->value_pitch;
    const float *source = a->source + keyed * a->key_size + valued * a->value_size;
    const float *weights = a->convolution + channel * taps, *inputs[MOST_TAPS];
    float *history = seat_of(a, sequence) + channel * (taps - 1);
    if (a->lengths[first] == 1) clear(history, (taps - 1) * pitch);

    for (i64 tap = 1; tap < taps; tap++) inputs[tap] = history + (tap - 1) * pitch;
    for (i64 token = first; token < stop; token++) {
        for (i64 tap = 1; tap < taps; tap++) inputs[tap - 1] = inputs[tap];
        inputs[taps - 1] = source + token * a->source_pitch;
        float *to = a->mixed + token * a->mixed_pitch + channel, *fork = fork_of(a, sequence, token, history);
        for (i64 tap = 1; fork && tap < taps; tap++) keep(fork + (tap - 1) * pitch, inputs[tap], size);
        vf squares = 0;
        for (i64 i = 0; i < size; i += LANES) {
            vf sum = 0;
            for (i64 tap = 0; tap < taps; tap++)
                sum = multiply_add(load(inputs[tap] + i), load(weights + tap * pitch + i), sum);
            sum = choose(lane_numbers() < (int)(size - i), silu(sum), 0.0f);
            squares = multiply_add(sum, sum, squares);
            store(to + i, sum);
        }
        if (is_value) continue;
        float total = sum_of(squares), factor = 1.0f / __builtin_sqrtf(total + 1e-6f) + total * 0.0f;
        if (head < a->key_heads) factor /= __builtin_sqrtf(size);
        for (i64 i = 0; i < size; i += LANES) store(to + i, load(to + i) * factor);
    }
    for (i64 tap = 1; tap < taps; tap++) keep(history + (tap - 1) * pitch, inputs[tap], size);
}

// One token's update of a strip. Its result replaces `values`. Both products are with the old state, which takes
// one pass: q @ (decay * S + outer(k, change)) is decay * (q @ S) + (q . k) * change.
INLINE void update_strip(float *strip, float *values, const float *query, const float *key, i64 key_size,
                         float decay, float beta) {
    enum { ROWS = 2, VECTORS = STRIP_VECTORS };
    const float *const both[ROWS] = {key, query};
    vf sums[ROWS][VECTORS], changes[VECTORS], overlaps = 0;
    EACH_CELL(r, v) sums[r][v] = 0;
    for (i64 i = 0; i < key_size; i++)
        EACH_CELL(r, v) sums[r][v] = multiply_add(load(strip + i * STRIP + v * LANES), both[r][i], sums[r][v]);
    for (i64 i = 0; i < key_size; i += LANES) overlaps = multiply_add(load(query + i), load(key + i), overlaps);
    float overlap = sum_of(overlaps);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        changes[v] = (load(values + v * LANES) - sums[0][v] * decay) * beta;
        store(values + v * LANES, multiply_add(changes[v], overlap, sums[1][v] * decay));
    }
    for (i64 i = 0; i < key_size; i++, strip += STRIP) {
        float element = key[i];
        UNROLL for (int v = 0; v < VECTORS; v++)
            store(strip + v * LANES, multiply_add(changes[v], element, load(strip + v * LANES) * decay));
    }
}

// A task takes one value head of one sequence.
KERNEL recur(const Delta *a, i64 head, i64 sequence) {
    i64 first = a->starts[sequence], stop = a->starts[sequence + 1], size = a->value_size;
    if (first == stop) return;
    i64 key_head = a->tiled ? head % a->key_heads : head / (a->value_heads / a->key_heads);
    i64 query = key_head * a->key_pitch, key = query + a->key_heads * a->key_pitch;
    i64 value = 2 * a->key_heads * a->key_pitch + head * a->value_pitch, decay = channels_of(a) + head;
    float *state = seat_of(a, sequence) + channels_of(a) * (a->taps - 1) + head * a->key_size * a->value_pitch;
    if (a->lengths[first] == 1) clear(state, a->key_size * a->value_pitch);

    for (i64 left = 0; left < size; left += STRIP) {
        for (i64 token = first; token < stop; token++) {
            float *row = a->mixed + token * a->mixed_pitch, values[STRIP] ALIGNED;
            UNROLL for (int i = 0; i < STRIP; i += LANES)
                store(values + i, load_within(row + value + left + i, size - left - i));
            update_strip(state + left * a->key_size, values, row + query, row + key, a->key_size, row[decay],
                         row[decay + a->head_pitch]);
            UNROLL for (int i = 0; i < STRIP; i += LANES) store(row + value + left + i, load(values + i));
            float *fork = fork_of(a, sequence, token, state + left * a->key_size);
            if (fork) keep(fork, state + left * a->key_size, a->key_size * STRIP);
        }
    }
    for (i64 token = first; token < stop; token++) {
        const float *result = a->mixed + token * a->mixed_pitch + value;
        const float *gates = a->source + token * a->source_pitch + gate_column(a) + head * size;
        float *to = a->output + token * a->output_pitch + head * size, factor = norm_factor(result, size, a->epsilon);
        for (i64 i = 0; i < size; i += LANES)
            store_within(to + i, load(result + i) * factor * load(a->norm + i) * silu(load(gates + i)), size - i);
    }
}
