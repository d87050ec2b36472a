/* Protection domains, memory regions, their keys and the locked-memory limit. */
#include "objects.h"
#include <sys/mman.h>
#include <unistd.h>

static size_t whole_pages(size_t bytes)
{
    size_t page = getpagesize();
    return (bytes + page - 1) / page * page;
}

int pin(size_t bytes)
{
    if (counts.pinned + whole_pages(bytes) > settings.memlock)
        return decline(ENOMEM, "%zu more bytes would pass the locked-memory limit of %lu", bytes,
                       settings.memlock);
    counts.pinned += whole_pages(bytes);
    return 0;
}

void unpin(size_t bytes)
{
    counts.pinned -= whole_pages(bytes);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    static uint32_t last_handle;
    ENTER(context, NULL);
    struct pd *pd = allocate(sizeof *pd);
    pd->ibv = (struct ibv_pd){context, ++last_handle};
    context_of(context)->users++;
    return &pd->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *handle)
{
    ENTER(handle->context, EINVAL);
    struct pd *pd = OUTER(pd, ibv, handle);
    if (pd->users)
        return reject(EBUSY, "ibv_dealloc_pd: %u objects still use it", pd->users);
    context_of(handle->context)->users--;
    free(pd);
    return 0;
}

static size_t page_offset(const void *address)
{
    return (uintptr_t)address % getpagesize();
}

/* Protection is tried on the end pages only, so that large regions stay untouched. */
static bool accessible(char *start, size_t length, bool writable)
{
    char *first = start - page_offset(start),
         *last = start + length - 1 - page_offset(start + length - 1);
    int populate = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (msync(first, last - first + 1, MS_ASYNC) != 0)
        return false;
    bool kernel_can_tell = madvise(first, 0, populate) == 0;
    return !kernel_can_tell ||
           (madvise(first, 1, populate) == 0 && madvise(last, 1, populate) == 0);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                unsigned access)
{
    static uint32_t first_try, keys[MAX_MRS];
    ENTER(pd->context, NULL);
    access &= ~(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB);
    if (access & ~(IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS))
        return reject_null(EOPNOTSUPP, "ibv_reg_mr: unsupported access flags in %#x", access);
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
        !(access & IBV_ACCESS_LOCAL_WRITE))
        return reject_null(
            EINVAL, "ibv_reg_mr: remote write and atomic access need IBV_ACCESS_LOCAL_WRITE");
    if (length == 0 || (uintptr_t)start + length < length ||
        page_offset(start) != page_offset((void *)iova))
        return reject_null(EINVAL, "ibv_reg_mr: bad range of %zu bytes at %p, iova %#lx", length,
                           start, iova);
    /* Callers may probe for read-only memory this way, so it is no misuse. */
    if (!accessible(start, length, access & IBV_ACCESS_LOCAL_WRITE))
        return decline_null(EFAULT, "ibv_reg_mr: %zu bytes at %p are not mapped with those rights",
                            length, start);
    if (counts.mrs == MAX_MRS - 1)
        return decline_null(ENOMEM, "ibv_reg_mr: too many regions");
    if (pin(page_offset(start) + length))
        return NULL;

    struct region *regions = tables_of(self)->regions;
    uint32_t index = first_try;
    while (index == 0 || regions[index].lkey)
        index = (index + 1) % MAX_MRS;
    first_try = counts.mrs < 1024 ? 0 : index;
    struct region *region = &regions[index];
    region->pd = pd->handle;
    region->access = access;
    region->iova = iova;
    region->length = length;
    region->host = (uintptr_t)start;
    /* Like Linux's mlx5 driver, it gives out a deregistered region's key again unchanged. The
     * fabric-wide tag keeps another process's key from matching. */
    if (!keys[index])
        keys[index] = index << 16 | fabric->next_key++ % RKEY_BIT;
    uint32_t lkey = region->lkey = keys[index];

    struct ibv_mr *mr = allocate(sizeof *mr);
    *mr = (struct ibv_mr){pd->context, pd, start, length, index, lkey, lkey ^ RKEY_BIT};
    OUTER(pd, ibv, pd)->users++;
    counts.mrs++;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, start, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    ENTER(mr->context, EINVAL);
    tables_of(self)->regions[mr->handle].lkey = 0;
    visitors_expel();
    unpin(page_offset(mr->addr) + mr->length);
    OUTER(pd, ibv, mr->pd)->users--;
    counts.mrs--;
    free(mr);
    return 0;
}

/* Turns `address` into the owner's virtual address, or says why the access is not allowed. */
const char *region_resolve(struct process *owner, uint32_t lkey, uint32_t pd, unsigned rights,
                           uint64_t *address, uint64_t length)
{
    struct region *shared = &tables_of(owner)->regions[lkey >> 16], region;
    bool valid = lkey && shared->lkey == lkey;
    memcpy(&region, shared, sizeof region);
    atomic_thread_fence(memory_order_acquire);
    if (!valid || shared->lkey != lkey)
        return "no region has this key";
    if (region.pd != pd)
        return "the region is in another protection domain";
    if (rights & ~region.access)
        return "the region lacks the access right";
    uint64_t offset = *address - region.iova;
    if (offset > region.length || length > region.length - offset)
        return "the range is out of bounds";
    *address = region.host + offset;
    return NULL;
}
