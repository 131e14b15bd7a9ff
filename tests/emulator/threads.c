// Runs a grid on the host: one block at a time, and a coroutine for each thread.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK_BYTES = 64 << 10, SHARED_BYTES = 227 << 10, GUARD_BYTES = 1024 };
enum { OK, DEADLOCK, SHARED_OVERRUN, NEVER_WAITED };

typedef struct { unsigned x, y, z; } Index;
Index threadIdx, blockIdx, gridDim;
_Alignas(1024) unsigned char shared_bytes[SHARED_BYTES + GUARD_BYTES];
int waited;

typedef struct { int arrived, phase; } Meeting;
static Meeting of_block, of_warps[MOST_THREADS / 32];
static jmp_buf scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES], finished[MOST_THREADS];
static int created, running;
static long progress;
static void (*kernel)(void**), **parameters;

void yield_thread(void) {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

void note_progress(void) { progress++; }

static void meet(Meeting* meeting, const int* expected) {
  const int phase = meeting->phase;
  meeting->arrived++, progress++;
  while (meeting->phase == phase) {
    if (meeting->arrived >= *expected) meeting->arrived = 0, meeting->phase++;
    else yield_thread();
  }
  progress++;
}

void meet_block(void) { meet(&of_block, &running); }

int meet_warp(void) {
  static const int lanes = 32;
  meet(&of_warps[threadIdx.x / 32], &lanes);
  return of_warps[threadIdx.x / 32].phase;
}

int warp_phase(void) { return of_warps[threadIdx.x / 32].phase; }

static void thread_main(void) {
  for (;;) {
    yield_thread();
    kernel(parameters);
    finished[threadIdx.x] = 1, running--, progress++;
  }
}

// Contexts only get a thread onto its stack; switching by them would cost a system call each time.
static void create_thread(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
  makecontext(&context, thread_main, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread], 1);
}

static int run_block(int count, int shared) {
  memset(shared_bytes, 0xff, shared + GUARD_BYTES);  // NaN in every float type
  memset(finished, 0, count);
  memset(of_warps, 0, sizeof of_warps);
  of_block.arrived = 0;
  for (running = count; running;) {
    const long start = progress;
    // A warp runs as far ahead as it can, and the order alternates, so that a missing barrier shows.
    for (int turn = 0; turn < count; turn += 32) {
      const int first = blockIdx.x % 2 ? count - 32 - turn : turn;
      for (long before = -1; before != progress;) {
        before = progress;
        for (int thread = first; thread < first + 32; thread++)
          if (!finished[thread]) resume(thread);
      }
    }
    if (progress == start) return created = 0, DEADLOCK;
  }
  for (int i = 0; i < GUARD_BYTES; i++)
    if (shared_bytes[shared + i] != 0xff) return SHARED_OVERRUN;
  return OK;
}

int run_grid(void (*entry)(void**), void** arguments, unsigned x, unsigned y, unsigned z, int count, int shared) {
  if (shared > SHARED_BYTES) return SHARED_OVERRUN;
  while (created < count) create_thread(created++);
  kernel = entry, parameters = arguments, waited = 0, gridDim = (Index){x, y, z};
  for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) {
        const int status = run_block(count, shared);
        if (status) return status;
      }
  return waited ? OK : NEVER_WAITED;
}
