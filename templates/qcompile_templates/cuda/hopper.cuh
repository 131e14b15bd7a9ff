// The PTX that only Hopper has: transaction barriers, the copy engine, clusters and wgmma.
#pragma once
#include "primitives.cuh"

struct __align__(64) TensorMap { u64 opaque[16]; };

// Lets the copy engine and wgmma see what this thread has stored in shared memory.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when enough threads have arrived and every byte announced has been copied.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    publish_stores();
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // For a whole warp: one arrival here, and one at the same barrier of the pair's other block.
  DEVICE void arrive_in_pair() {
    if (threadIdx.x % 32 < 2)
      asm volatile("{ .reg .b32 there;\n"
                   "mapa.shared::cluster.u32 there, %0, %1;\n"
                   "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)), "r"(threadIdx.x % 32) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Returns once the latest phase of this parity is over. A new barrier lets parity 1 through.
  DEVICE void wait(int parity) {
    asm volatile("{ .reg .pred over;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra AGAIN; }" ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

// A box is 64 columns of 16 bits, in the 128-byte swizzle. Rows outside the buffer arrive as zeros.
DEVICE void copy_box(void* to, const TensorMap* map, int column, int row, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)) : "memory");
}

// Makes a cluster of blocks 2i and 2i + 1. Neither may end while the other can still arrive at its barriers.
#define IN_PAIRS __cluster_dims__(2, 1, 1)

// For all threads of both blocks, once their barriers are made.
DEVICE void meet_pair() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Both blocks ask for the same box. Block `reader` of the two reads it, and it arrives in both.
DEVICE void copy_box_to_pair(void* to, const TensorMap* map, int column, int row, Barrier* barrier, int reader) {
  if (blockIdx.x % 2 == reader)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(u16(3)) : "memory");
}

template <int COUNT>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Describes 16 columns of a box to wgmma: the address, 1024 bytes between groups of 8 rows, the swizzle.
DEVICE u64 describe_box(const void* box, int step) {
  return u64(((shared_address(box) & 0x3ffff) >> 4) + step * 2) | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Describes 16 rows of some boxes to a wgmma that sums over rows. The next 64 columns lie `box_bytes` further.
DEVICE u64 describe_rows(const void* box, int box_bytes) {
  return u64((shared_address(box) & 0x3ffff) >> 4) | u64(box_bytes >> 4) << 16 | 64ull << 32 | 1ull << 62;
}
DEVICE u64 advance(u64 description, int bytes) { return description + (bytes >> 4); }

DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a register's uses across the fences above.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                          "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FIRST_128 FIRST_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85," \
                           "%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107," \
                           "%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// c += a * box' for a warpgroup, or with OVER_ROWS a * box. Each warp gives 16 rows of `a`, laid out as for mma.
#define DEFINE_WGMMA(type, columns, sums, operands, ...)                                                \
  template <bool ADD = true, bool OVER_ROWS = false>                                                    \
  DEVICE void wgmma(type, float (&c)[columns / 2], const u32 (&a)[4], u64 box) {                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type                \
                 " {" sums "}, " operands ";" : __VA_ARGS__                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(box), "n"(+ADD), "n"(+OVER_ROWS));   \
  }
#define DEFINE_WGMMAS(type)                                                                             \
  DEFINE_WGMMA(type, 32, FIRST_16, "{%16,%17,%18,%19}, %20, %21, 1, 1, %22", SUMS_16(0))                \
  DEFINE_WGMMA(type, 64, FIRST_32, "{%32,%33,%34,%35}, %36, %37, 1, 1, %38", SUMS_16(0), SUMS_16(16))   \
  DEFINE_WGMMA(type, 128, FIRST_64, "{%64,%65,%66,%67}, %68, %69, 1, 1, %70", SUMS_64(0))               \
  DEFINE_WGMMA(type, 256, FIRST_128, "{%128,%129,%130,%131}, %132, %133, 1, 1, %134", SUMS_64(0), SUMS_64(64))
DEFINE_WGMMAS(f16)
DEFINE_WGMMAS(bf16)

// The same for 32 columns of E4M3. It keeps only about 14 bits of a sum, so callers add up short runs in float32.
struct e4m3 {};
template <bool ADD = true>
DEVICE void wgmma(e4m3, float (&c)[64], const u32 (&a)[4], u64 box) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FIRST_64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1;"
               : SUMS_64(0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(box), "n"(+ADD));
}
