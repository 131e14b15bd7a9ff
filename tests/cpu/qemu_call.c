// Maps its standard input at BASE, calls the function that the first words name, and leaves the result there.
#include <stdint.h>

enum { LSEEK = 62, EXIT = 93, MMAP = 222, SEEK_END = 2, ALL_ACCESS = 7, SHARED_AND_FIXED = 0x11, AT_HWCAP = 16 };

typedef struct {
    int64_t result, hwcap;
    int64_t (*function)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
    int64_t arguments[6];
} Call;

static int64_t call_system(int64_t number, int64_t a, int64_t b, int64_t c, int64_t d) {
    register int64_t x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c,
                     x3 __asm__("x3") = d, x4 __asm__("x4") = 0, x5 __asm__("x5") = 0;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
}

__attribute__((used)) static void begin(const int64_t *stack) {
    Call *call = (Call *)call_system(MMAP, BASE, call_system(LSEEK, 0, 0, SEEK_END, 0), ALL_ACCESS, SHARED_AND_FIXED);
    for (stack += stack[0] + 2; *stack++;) {}  // past the arguments and the environment
    for (; stack[0]; stack += 2)
        if (stack[0] == AT_HWCAP) call->hwcap = stack[1];
    const int64_t *a = call->arguments;
    if (call->function) call->result = call->function(a[0], a[1], a[2], a[3], a[4], a[5]);
    call_system(EXIT, 0, 0, 0, 0);
}

__asm__(".globl _start\n_start: mov x0, sp\nb begin");
