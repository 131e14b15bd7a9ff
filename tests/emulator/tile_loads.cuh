// The host's version of the kernels' tile_loads.cuh. Each kernel includes it anew, in its own namespace.
#include "primitives.cuh"

__attribute__((noinline)) inline void load_blocks(u32 (&to)[4], const void* row) {
  const uint4* rows = from_all_lanes(*(const uint4*)row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) to[i] = ((const u32*)&rows[8 * i + lane / 4])[lane % 4];
}

__attribute__((noinline)) inline void load_blocks_transposed(u32 (&to)[4], const void* row) {
  const uint4* rows = from_all_lanes(*(const uint4*)row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    const uint4* pair = &rows[8 * i + lane % 4 * 2];
    to[i] = ((const u16*)pair)[lane / 4] | u32(((const u16*)(pair + 1))[lane / 4]) << 16;
  }
}
