// Loads a 16 x 16 tile of 16-bit numbers from shared memory into mma fragments, as four blocks of 8 x 8.
// Lanes 8i to 8i + 7 give the addresses of the rows of the block that goes to register i.
#pragma once
#include "primitives.cuh"

DEVICE void load_blocks(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void load_blocks_transposed(u32 (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}
