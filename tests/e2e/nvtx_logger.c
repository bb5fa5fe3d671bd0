// Stands in for a profiler: NVTX loads this library, and it prints each range as it starts and ends.
#include <stddef.h>
#include <stdio.h>

// The ids and the table of callbacks, as in NVTX's nvtxTypes.h.
enum { CALLBACKS = 1, CORE = 1, RANGE_PUSH = 9, RANGE_POP = 11 };
struct Callbacks {
    size_t size;
    int (*functions_of)(int module, void**** table, unsigned* count);
};

static int push(const char* name) { return printf("%s\n", name); }
static int pop(void) { return printf("end\n"); }

int InitializeInjectionNvtx2(const struct Callbacks* (*table_of)(unsigned id)) {
    void*** functions;
    unsigned count;
    table_of(CALLBACKS)->functions_of(CORE, &functions, &count);
    *functions[RANGE_PUSH] = push;
    *functions[RANGE_POP] = pop;
    return 1;
}
