/* Finds the functions that the double's own ones hide. */
#include "files.h"
#include <dlfcn.h>

const struct next *next(void)
{
    static struct next functions;
    static _Atomic bool found;
    if (!found) {
#define FIND_NEXT(name) functions.name = dlsym(RTLD_NEXT, #name);
        REPLACED(FIND_NEXT)
        found = true;
    }
    return &functions;
}

/* Early, since a signal handler or a forked child must not be the first to ask. */
__attribute__((constructor)) static void find_early(void)
{
    next();
}
