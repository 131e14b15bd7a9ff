// A mixture of experts, once routed. The step's choices are sorted by expert, and each has a row in that order.
// So an expert's panel is read once, for one token or for many, by the tiles that other projections use.
#pragma once
#include "project.h"
#include "route.h"

#define READING_COST 3  // of an expert's weights, in rows multiplied by them

// The rows of an expert that has some.
typedef struct {
    int32_t expert, first, stop;
} Run;

typedef struct {
    int32_t count, cost;  // of all the runs
    Run runs[];
} Runs;

INLINE i64 cost_of(const Run *run) { return run->stop - run->first + READING_COST; }

typedef struct {
    Runs *runs;
    int32_t *tokens;  // of each row
    int32_t *next_rows;  // scratch, for each expert
    ExpertChoice *choices;
    i64 count, chosen, experts;
} Sort;

KERNEL sort_choices(const Sort *a) {
    int32_t *next_rows = a->next_rows, rows = 0, count = 0;
    for (i64 i = 0; i < a->experts; i += LANES) *(vi *)(next_rows + i) = 0;
    for (i64 i = 0; i < a->count * a->chosen; i++) next_rows[a->choices[i].expert]++;
    for (int expert = 0, experts = a->experts; expert < experts; expert++) {
        if (!next_rows[expert]) continue;
        Run run = a->runs->runs[count++] = (Run){expert, rows, rows + next_rows[expert]};
        next_rows[expert] = run.first, rows = run.stop;
    }
    a->runs->count = count, a->runs->cost = rows + count * READING_COST;
    ExpertChoice *choice = a->choices;
    for (i64 token = 0; token < a->count; token++)
        for (i64 i = 0; i < a->chosen; i++, choice++) a->tokens[choice->row = next_rows[choice->expert]++] = token;
}

typedef struct {
    Project first;  // of the bank's first expert
    const Runs *runs;
    const int32_t *places;  // of each expert in the bank, or -1
    i64 panels, stride, tasks;  // the stride is in panels too
} ProjectExperts;

// The runs' panels are laid end to end, each as long as its cost, and a task takes those that start in its equal part
// of the line. So the grid is the same for any routing, and a popular expert is shared among more threads.
OUTLINE void project_experts(const ProjectExperts *a, i64 task, i64 unused, const Tiles *tiles) {
    i64 line = a->runs->cost * a->panels, low = line * task / a->tasks, high = line * (task + 1) / a->tasks;
    for (const Run *run = a->runs->runs; high > 0; run++) {
        i64 cost = cost_of(run), length = cost * a->panels, place;
        if (low < length && (place = a->places[run->expert]) >= 0) {
            Project own = a->first;
            own.weight += place * a->stride * own.panel_bytes;
            own.bias = own.bias ? own.bias + place * a->stride * PANEL : NULL;
            own.count = run->stop;
            for (i64 panel = (greater(low, 0) + cost - 1) / cost; panel < a->panels && panel * cost < high; panel++)
                project_rows(&own, panel, run->first, run->stop, tiles);
        }
        low -= length, high -= length;
    }
}

#ifdef USES_permute_choices
typedef struct {
    float *output;
    const float *source;
    const ExpertChoice *choices;
    const int32_t *places, *orders;
    i64 count, chosen, width, pitch, by_token;  // otherwise the source has sorted rows too
} PermuteChoices;

// For a bank whose experts each have their own act-order.
KERNEL permute_choices(const PermuteChoices *a, i64 task, i64 which) {
    EACH_ROW(token, task, a->count) {
        ExpertChoice choice = a->choices[token * a->chosen + which];
        if (a->places[choice.expert] < 0) continue;
        const int32_t *order = a->orders + a->places[choice.expert] * a->width;
        const float *from = a->source + (a->by_token ? token : choice.row) * a->pitch;
        float *to = a->output + choice.row * a->pitch;
        for (i64 i = 0, width = a->width; i < width; i++) to[i] = from[order[i]];
    }
}
#endif

typedef struct {
    float *output;
    const float *results;
    const float *shared, *shared_gates;  // either may be null
    const ExpertChoice *choices;
    i64 count, chosen, width, pitch, gate_pitch;
} Combine;

// The padding must stay zero even if the weight is NaN.
OUTLINE void add_scaled(float *to, const float *from, float weight, i64 width) {
    for (i64 i = 0; i < width; i += LANES)
        store_within(to + i, multiply_add(load(from + i), weight, load(to + i)), width - i);
}

// A token adds its results in the order of its own choices, whoever its neighbours are.
KERNEL combine(const Combine *a, i64 task) {
    EACH_ROW(token, task, a->count) {
        float *to = a->output + token * a->pitch;
        const ExpertChoice *choices = a->choices + token * a->chosen;
        for (i64 i = 0; i < a->chosen; i++)
            add_scaled(to, a->results + choices[i].row * a->pitch, choices[i].weight, a->width);
        if (a->shared) {
            float weight = a->shared_gates ? sigmoid(a->shared_gates[token * a->gate_pitch])[0] : 1;
            add_scaled(to, a->shared + token * a->pitch, weight, a->width);
        }
    }
}
