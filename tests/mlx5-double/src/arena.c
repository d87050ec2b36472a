/* Hands out this process's part of the fabric to receive queues, as zeroes. Offset 0 means none. */
#include "objects.h"
#include <sys/mman.h>

/* Blocks are powers of two; their untouched tails cost no memory. */
struct block {
    _Alignas(64) uint32_t order;
    uint32_t next_free;
};

static uint32_t free_blocks[32];
static size_t used;

uint32_t arena_take(size_t size)
{
    uint32_t order = 12;
    while (((size_t)1 << order) < size + sizeof(struct block))
        order++;
    uint32_t offset = free_blocks[order];
    if (offset) {
        free_blocks[order] = ((struct block *)arena_at(self, offset))[-1].next_free;
        return offset;
    }
    if (used + ((size_t)1 << order) > ARENA_SIZE)
        return 0;
    ((struct block *)arena_at(self, used))->order = order;
    offset = used + sizeof(struct block);
    used += (size_t)1 << order;
    return offset;
}

void arena_give(uint32_t offset)
{
    struct block *block = (struct block *)arena_at(self, offset) - 1;
    uint32_t order = block->order;
    size_t size = (size_t)1 << order;
    if (size % getpagesize() != 0 || madvise(block, size, MADV_REMOVE) != 0)
        memset(block, 0, size);
    *block = (struct block){order, free_blocks[order]};
    free_blocks[order] = offset;
}

void arena_forget(void)
{
    used = 0;
    memset(free_blocks, 0, sizeof free_blocks);
}
