// The host's version of the kernels' hopper.cuh.
#pragma once
#include "primitives.cuh"

struct TensorMap { u64 address, rows, row_bytes, box_rows; };

struct Barrier {
  int bytes;
  u16 arrivals, missing : 15, parity : 1;

  void init(int count) { bytes = 0, arrivals = missing = count, parity = 0; }
  void update(int arrived, int added_bytes) {
    missing -= arrived, bytes += added_bytes;
    if (!missing && !bytes) missing = arrivals, parity ^= 1;
    note_progress();
  }
  void arrive() { update(1, 0); }
  void arrive_in_pair() {
    if (threadIdx.x % 32 == 0) update(2, 0);
  }
  void arrive_expecting(int count) { update(1, count); }
  void wait(int phase) {
    while (parity == phase) yield_thread();
  }
};
static_assert(sizeof(Barrier) == 8);

inline void copy_bulk(void* to, const void* from, int bytes, Barrier* barrier) {
  __builtin_memcpy(to, from, bytes);
  barrier->update(0, -bytes);
}

// The swizzle is a function of the address: its 128-byte row picks the order of the 16-byte pieces.
inline u16& swizzled(u64 offset) { return *(u16*)(shared_bytes + (offset ^ (offset >> 7 & 7) << 4)); }

inline void copy_box(void* to, const TensorMap* map, int column, int row, Barrier* barrier) {
  for (u64 r = 0; r < map->box_rows; r++)
    for (int c = 0; c < 64; c++)
      swizzled((u8*)to - shared_bytes + r * 128 + c * 2) =
          row + r < map->rows ? ((const u16*)(map->address + (row + r) * map->row_bytes))[column + c] : 0;
  barrier->update(0, -int(map->box_rows) * 128);
}

// Blocks run one at a time, so each of a pair also plays the other's part.
#define IN_PAIRS
inline void meet_pair() {
  if (gridDim.x % 2) __builtin_trap();
  meet_block();
}
inline void copy_box_to_pair(void* to, const TensorMap* map, int column, int row, Barrier* barrier, int) { copy_box(to, map, column, row, barrier); }

template <int> void shrink_registers() {}
template <int> void grow_registers() {}
inline u64 describe_box(const void* box, int step) { return (const u8*)box - shared_bytes + step * 32; }
inline u64 describe_rows(const void* box, u64 box_bytes) { return describe_box(box, 0) | box_bytes << 32; }
inline u64 advance(u64 description, int bytes) { return description + bytes; }
inline void publish_stores() {}
inline void begin_wgmma() {}
inline void commit_wgmma() {}
template <int> void wait_for_wgmma() { meet_warp(); }
template <class T> void pin(T&) {}

template <bool ADD = true, bool OVER_ROWS = false, class Type, int SUMS>
__attribute__((noinline)) void wgmma(Type, float (&c)[SUMS], const u32 (&a)[4], u64 box) {
  const auto* all = Type::share(a, 0, 0);
  const int lane = threadIdx.x % 32;
  for (int i = 0; !ADD && i < SUMS; i++) c[i] = 0;
  for (int k = 0; k < 16; k++) {
    const float top = Type::a_at(all, lane / 4, k), bottom = Type::a_at(all, lane / 4 + 8, k);
    for (int i = 0; i < SUMS; i += 4)
      for (int j = 0; j < 2; j++) {
        const int n = i * 2 + lane % 4 * 2 + j;
        const float b = Type::low(swizzled(OVER_ROWS ? u32(box) + n / 64 * (box >> 32) + k * 128 + n % 64 * 2 : box + n * 128 + k * 2));
        c[i + j] += top * b, c[i + j + 2] += bottom * b;
      }
  }
}

// Its sums are float32 here, and coarser on a GPU.
struct e4m3 {};
template <bool ADD = true>
__attribute__((noinline)) void wgmma(e4m3, float (&c)[64], const u32 (&a)[4], u64 box) {
  static float values[256];
  if (values[1] == 0) for (u32 code = 0; code < 256; code++) values[code] = f16::low(f16_from_e4m3(code));
  struct Registers { u32 a[4]; };
  const Registers* all = from_all_lanes(Registers{a[0], a[1], a[2], a[3]});
  const int lane = threadIdx.x % 32;
  for (int i = 0; !ADD && i < 64; i++) c[i] = 0;
  for (int k = 0; k < 32; k++)
    for (int i = 0; i < 64; i++) {
      const u32 weight = all[lane / 4 * 4 + k % 16 / 4].a[k / 16 * 2 + i / 2 % 2] >> k % 4 * 8 & 255;
      const u32 activation = swizzled(box + (i / 4 * 8 + lane % 4 * 2 + i % 2) * 128 + k / 2 * 2) >> k % 2 * 8 & 255;
      c[i] += values[weight] * values[activation];
    }
}
