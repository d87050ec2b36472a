/* Protection domains, memory regions, their keys and the locked-memory limit. */
#include "objects.h"
#include <sys/mman.h>

static uint32_t first_try, keys[MAX_MRS];

struct mr {
    struct object object;
    struct object *pd;
    uint32_t index;
    size_t pinned;
    bool relaxed;
};

/* Many doorbell records share a page, which is pinned once. */
struct record_page {
    LIST_ENTRY(record_page) link;
    uint64_t number;
    unsigned users;
};

static size_t pages_under(uint64_t start, size_t length)
{
    size_t page = getpagesize();
    return length ? roundup(start % page + length, page) : 0;
}

static int pin(size_t bytes)
{
    if (counts.pinned + bytes > settings.memlock)
        return decline(ENOMEM, "%zu more bytes would pass the locked-memory limit of %lu", bytes,
                       settings.memlock);
    counts.pinned += bytes;
    return 0;
}

int ring_pin(struct context *context, struct pins *pins, uint64_t ring, size_t length,
             uint64_t record)
{
    struct record_page *page;
    LIST_FOREACH (page, &context->record_pages, link)
        if (page->number == record / getpagesize())
            break;
    if (pin(pages_under(ring, length) + (page ? 0 : getpagesize())))
        return ENOMEM;
    if (!page) {
        page = allocate(sizeof *page);
        page->number = record / getpagesize();
        LIST_INSERT_HEAD(&context->record_pages, page, link);
    }
    page->users++;
    *pins = (struct pins){pages_under(ring, length), page};
    return 0;
}

void ring_unpin(struct pins *pins)
{
    counts.pinned -= pins->bytes;
    if (pins->page && --pins->page->users == 0) {
        counts.pinned -= getpagesize();
        LIST_REMOVE(pins->page, link);
        free(pins->page);
    }
}

int alloc_pd(const struct call *call)
{
    struct object *pd = object_new(call->context, OBJECT_PD, sizeof *pd);
    ((struct ib_uverbs_alloc_pd_resp *)call->out)->pd_handle = pd->handle;
    ((struct mlx5_ib_alloc_pd_resp *)call->driver_out)->pdn = pd->handle;
    return 0;
}

int dealloc_pd(const struct call *call)
{
    const struct ib_uverbs_dealloc_pd *in = call->in;
    return object_destroy(object_find(call->context, OBJECT_PD, in->pd_handle));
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

static int check_region(const struct ib_uverbs_reg_mr *in, unsigned access)
{
    char *start = (char *)in->start;
    if (access & ~(IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS))
        return reject(EOPNOTSUPP, "ibv_reg_mr: unsupported access flags in %#x", access);
    if (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) &&
        !(access & IBV_ACCESS_LOCAL_WRITE))
        return reject(EINVAL,
                      "ibv_reg_mr: remote write and atomic access need IBV_ACCESS_LOCAL_WRITE");
    if (in->length == 0 || in->start + in->length < in->length ||
        page_offset(start) != page_offset((void *)in->hca_va))
        return reject(EINVAL, "ibv_reg_mr: bad range of %llu bytes at %p, iova %#llx", in->length,
                      start, in->hca_va);
    /* Callers may probe for read-only memory this way, so it is no misuse. */
    if (!accessible(start, in->length, access & IBV_ACCESS_LOCAL_WRITE))
        return decline(EFAULT, "ibv_reg_mr: %llu bytes at %p are not mapped with those rights",
                       in->length, start);
    return counts.mrs == MAX_MRS - 1 ? decline(ENOMEM, "ibv_reg_mr: too many regions") : 0;
}

int reg_mr(const struct call *call)
{
    const struct ib_uverbs_reg_mr *in = call->in;
    unsigned access = in->access_flags & ~(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB);
    struct object *pd = object_find(call->context, OBJECT_PD, in->pd_handle);
    int error = pd ? check_region(in, access) : EINVAL;
    if (error || (error = pin(pages_under(in->start, in->length))))
        return error;

    struct region *regions = tables_of(self)->regions;
    uint32_t index = first_try;
    while (index == 0 || regions[index].lkey)
        index = (index + 1) % MAX_MRS;
    first_try = counts.mrs < 1024 ? 0 : index;
    struct region *region = &regions[index];
    region->pd = pd->handle;
    region->access = access;
    region->iova = in->hca_va;
    region->length = in->length;
    region->host = in->start;
    /* Like Linux's mlx5 driver, it gives out a deregistered region's key again unchanged. The
     * fabric-wide tag keeps another process's key from matching. */
    if (!keys[index])
        keys[index] = index << 16 | fabric->next_key++ % RKEY_BIT;
    uint32_t lkey = region->lkey = keys[index];

    struct mr *mr = object_new(call->context, OBJECT_MR, sizeof *mr);
    mr->pd = pd;
    mr->index = index;
    mr->pinned = pages_under(in->start, in->length);
    mr->relaxed = in->access_flags & IBV_ACCESS_RELAXED_ORDERING;
    pd->users++;
    counts.mrs++;
    counts.registrations++;
    counts.relaxed_mrs += mr->relaxed;
    *(struct ib_uverbs_reg_mr_resp *)call->out = (struct ib_uverbs_reg_mr_resp){
        .mr_handle = mr->object.handle, .lkey = lkey, .rkey = lkey ^ RKEY_BIT};
    return 0;
}

void mr_release(struct object *object)
{
    struct mr *mr = (struct mr *)object;
    tables_of(self)->regions[mr->index].lkey = 0;
    visitors_expel();
    mr->pd->users--;
    counts.pinned -= mr->pinned;
    counts.relaxed_mrs -= mr->relaxed;
    counts.mrs--;
}

int dereg_mr(const struct call *call)
{
    const struct ib_uverbs_dereg_mr *in = call->in;
    return object_destroy(object_find(call->context, OBJECT_MR, in->mr_handle));
}

void keys_forget(void)
{
    first_try = 0;
    memset(keys, 0, sizeof keys);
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
