// Loads a 16 x 16 tile of 16-bit numbers from shared memory into mma fragments, as four blocks of 8 x 8.
// Lanes 8i to 8i + 7 give the addresses of the rows of the block that goes to register i.
#pragma once
#include "primitives.cuh"

#if __CUDA_ARCH__ >= 750
DEVICE void load_blocks(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void load_blocks_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}
#else
// Volta has no such instruction, so each lane asks for the addresses that it needs.
DEVICE const u8* row_of_lane(const void* row, int lane) {
  return (const u8*)__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(row), lane));
}

DEVICE void load_blocks(u32 (&to)[4], const void* row) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; i++) to[i] = ((const u32*)row_of_lane(row, 8 * i + lane / 4))[lane % 4];
}

DEVICE void load_blocks_transposed(u32 (&to)[4], const void* row) {
  const int lane = threadIdx.x % 32;
  const auto element = [&](int giver) -> u32 { return ((const u16*)row_of_lane(row, giver))[lane / 4]; };
#pragma unroll
  for (int i = 0; i < 4; i++) to[i] = element(8 * i + lane % 4 * 2) | element(8 * i + lane % 4 * 2 + 1) << 16;
}
#endif
