// Runs a plan's launches on a pool of threads. qrun._devices.cpu_pool is the other side of this interface.
//
// There is no barrier. A launch ends when its tasks are done, whoever did them: each thread takes from its own
// share and then from the others', so a thread that has lost its core delays only the task it holds.
#include <stdatomic.h>
#include <stdint.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT __attribute__((visibility("default")))
#define OWN_LINE __attribute__((aligned(128)))
#define SPINS 256        // a round of spinning: a few microseconds
#define IDLE_ROUNDS 128  // before a worker sleeps: enough to span the gap between two decode steps
#define WAIT_ROUNDS 32   // before the caller sleeps on an unfinished task

typedef int64_t i64;

typedef struct {
    i64 size, per;
    const i64 *count;
} Extent;

typedef struct {
    void (*kernel)(const void *arguments, i64 x, i64 y);
    const void *arguments;
    Extent x, y;
} Launch;

// An argument that takes one of the step's counts.
typedef struct {
    i64 *argument;
    const i64 *count;
} Patch;

// Starts as zeros.
typedef struct {
    OWN_LINE _Atomic uint32_t generation;
    _Atomic uint32_t workers_asleep, stopping;
    const Launch *launch;
    i64 width;
    OWN_LINE _Atomic uint32_t unfinished;
    _Atomic uint32_t caller_asleep;
    struct {
        OWN_LINE _Atomic uint64_t tasks;  // the next one in the low half, the end in the high half
    } shares[];
} Pool;

#if defined(__x86_64__)
enum { FUTEX = 202, SCHED_YIELD = 24 };
static void relax(void) { __builtin_ia32_pause(); }
static void call_system(i64 number, void *address, i64 operation, i64 value) {
    register i64 no_timeout __asm__("r10") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(address), "S"(operation), "d"(value), "r"(no_timeout)
                     : "rcx", "r11", "memory");
}
#else
enum { FUTEX = 98, SCHED_YIELD = 124 };
static void relax(void) { __asm__ volatile("isb"); }
static void call_system(i64 number, void *address, i64 operation, i64 value) {
    register i64 x8 __asm__("x8") = number, x0 __asm__("x0") = (i64)address, x1 __asm__("x1") = operation,
                    x2 __asm__("x2") = value, no_timeout __asm__("x3") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(no_timeout) : "memory");
}
#endif

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

static void sleep_while(_Atomic uint32_t *word, uint32_t value, _Atomic uint32_t *asleep) {
    *asleep = 1;
    call_system(FUTEX, word, FUTEX_WAIT_PRIVATE, value);
}

static void wake(_Atomic uint32_t *word, _Atomic uint32_t *asleep) {
    if (*asleep && atomic_exchange(asleep, 0)) call_system(FUTEX, word, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static int any_left(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

static void take_tasks(Pool *pool, i64 self, i64 threads) {
    uint32_t finished = 0;
    for (i64 i = 0; i < threads; i++) {
        _Atomic uint64_t *share = &pool->shares[(self + i) % threads].tasks;
        for (uint64_t claim; any_left(*share) && any_left(claim = atomic_fetch_add(share, 1)); finished++) {
            // Read only after the claim: the launch cannot change until this task is reported.
            const Launch *launch = pool->launch;
            uint32_t task = claim, width = pool->width;
            launch->kernel(launch->arguments, task % width, task / width);
        }
    }
    if (finished && atomic_fetch_sub(&pool->unfinished, finished) == finished)
        wake(&pool->unfinished, &pool->caller_asleep);
}

static i64 measure(Extent extent) { return extent.size * ((*extent.count + extent.per - 1) / extent.per); }

static void run_launch(Pool *pool, i64 threads, const Launch *launch) {
    i64 width = measure(launch->x), height = measure(launch->y), tasks = width * height;
    if (tasks <= 1 || threads == 1) {
        for (i64 y = 0; y < height; y++)
            for (i64 x = 0; x < width; x++) launch->kernel(launch->arguments, x, y);
        return;
    }
    pool->launch = launch, pool->width = width;
    atomic_store_explicit(&pool->unfinished, tasks, memory_order_relaxed);
    for (i64 i = 0; i < threads; i++) {
        uint64_t first = (tasks * i + threads - 1) / threads, end = (tasks * (i + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->shares[i].tasks, end << 32 | first, memory_order_release);
    }
    pool->generation++;
    wake(&pool->generation, &pool->workers_asleep);
    take_tasks(pool, 0, threads);
    for (uint32_t left, spins = 0; (left = pool->unfinished); spins++) {
        if (spins < WAIT_ROUNDS * SPINS) relax();
        else sleep_while(&pool->unfinished, left, &pool->caller_asleep);
    }
}

EXPORT i64 pool_bytes(i64 threads) { return sizeof(Pool) + threads * sizeof(((Pool *)0)->shares[0]); }

EXPORT void pool_run(Pool *pool, i64 threads, const Launch *launches, i64 launch_count, const Patch *patches,
                     i64 patch_count) {
    for (i64 i = 0; i < patch_count; i++) *patches[i].argument = *patches[i].count;
    for (i64 i = 0; i < launch_count; i++) run_launch(pool, threads, launches + i);
}

// The life of worker `self`, from 1 to threads - 1. The caller of pool_run is thread 0.
EXPORT void pool_work(Pool *pool, i64 threads, i64 self) {
    for (;;) {
        uint32_t seen = pool->generation;
        if (pool->stopping) return;
        take_tasks(pool, self, threads);
        for (uint32_t spins = 1; pool->generation == seen; spins++) {
            if (spins >= IDLE_ROUNDS * SPINS) sleep_while(&pool->generation, seen, &pool->workers_asleep);
            else if (spins % SPINS == 0) call_system(SCHED_YIELD, 0, 0, 0);  // it holds no task, so others go first
            else relax();
        }
    }
}

EXPORT void pool_stop(Pool *pool) {
    pool->stopping = 1;
    pool->generation++;
    call_system(FUTEX, &pool->generation, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

// The instruction sets that this processor and its operating system can run, best first.
// `hwcap` is AT_HWCAP of the auxiliary vector, which only the C library keeps.
EXPORT const char *instruction_sets(uint64_t hwcap) {
#if defined(__x86_64__)
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    const unsigned ymm_state = 0x6, zmm_state = 0xe6;
    unsigned a, b, c, d, saved_state;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return "portable";
    __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
    if ((saved_state & ymm_state) != ymm_state || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return "portable";
    if ((saved_state & zmm_state) == zmm_state && (b & wide) == wide && (c & bit_AVX512VNNI))
        return "avx512 avx2 portable";
    return "avx2 portable";
#else
    const uint64_t asimddp = 1 << 20;
    return hwcap & asimddp ? "dotprod portable" : "portable";
#endif
}
