/* Maps the fabric, holds this process's slot in it, and finds queue pairs by number. */
#include "objects.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct fabric *fabric;
struct process *self;

static int fabric_map(void)
{
    const char *path = getenv("MLX5_DOUBLE_FABRIC");
    int fd = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)
                  : memfd_create("mlx5-double", MFD_CLOEXEC);
    struct stat file;
    void *map = MAP_FAILED;
    if (fd >= 0 && fstat(fd, &file) == 0) {
        if (file.st_size != 0 && file.st_size != sizeof *fabric)
            errno = EINVAL;
        else if (file.st_size != 0 || ftruncate(fd, sizeof *fabric) == 0)
            map = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd,
                       0);
    }
    int error = errno;
    if (fd >= 0)
        close(fd);
    if (map == MAP_FAILED)
        return decline(error,
                       "cannot map the fabric (%s); MLX5_DOUBLE_FABRIC must name a fabric or a new "
                       "or empty file",
                       strerror(error));
    madvise(map, sizeof *fabric, MADV_DONTDUMP);
    madvise(map, sizeof *fabric, MADV_RANDOM);
    fabric = map;
    return 0;
}

bool process_alive(const struct process *p)
{
    uint32_t tid = p->tid;
    return tid != 0 && p->life == tid;
}

static bool visited(const struct process *p)
{
    for (uint32_t i = 0; i < fabric->slots_used; i++)
        if (fabric->processes[i].visiting == slot_of(p) + 1 && process_alive(&fabric->processes[i]))
            return true;
    return false;
}

static bool slot_claim(struct process *p)
{
    /* The engine thread uses no robust mutex, so it can replace the C library's list. */
    static struct robust_list_head robust = {.list = {&robust.list}};
    uint32_t life = p->life;
    if (life & FUTEX_TID_MASK)
        return false;
    robust.list_op_pending = (struct robust_list *)&p->life;
    if (syscall(SYS_set_robust_list, &robust, sizeof robust) != 0 ||
        !atomic_compare_exchange_strong(&p->life, &life, gettid()))
        return false;
    p->tid = 0;
    /* A stopped visitor of the last owner may yet write here. */
    if (visited(p) || madvise(tables_of(p), sizeof(struct tables), MADV_REMOVE) != 0) {
        p->life = 0;
        return false;
    }
    p->incarnation++;
    p->ticket++;
    p->visiting = p->inbox = 0;
    p->collections_ended = p->collections_begun;
    p->sleep = AWAKE;
    p->down = settings.down;
    uint32_t used = fabric->slots_used;
    while (used <= slot_of(p) &&
           !atomic_compare_exchange_weak(&fabric->slots_used, &used, slot_of(p) + 1))
        ;
    p->tid = gettid();
    return true;
}

/* The slot is held for as long as the calling thread lives. */
int fabric_join(void)
{
    int error = fabric ? 0 : fabric_map();
    if (error)
        return error;
    for (struct process *p = fabric->processes; p < fabric->processes + MAX_PROCESSES; p++)
        if (slot_claim(p)) {
            self = p;
            return 0;
        }
    return decline(ENOMEM,
                   "the fabric already has %d processes, or its file system cannot punch holes",
                   MAX_PROCESSES);
}

/* The kernel stores AWAKE and wakes in one step, so a caller that dies cannot do one without the
 * other. */
void process_wake(struct process *p)
{
    if (p->sleep == ASLEEP)
        syscall(SYS_futex, &p->sleep, FUTEX_WAKE_OP, 1, 0, &p->sleep,
                FUTEX_OP(FUTEX_OP_SET, AWAKE, FUTEX_OP_CMP_EQ, 0));
}

/* An entry is number, slot and index. It is never removed: it lapses with what it points to. */
static struct process *entry_owner(uint64_t entry)
{
    struct process *p = &fabric->processes[(entry >> 16) % MAX_PROCESSES];
    uint32_t number = entry >> 32;
    return number && process_alive(p) && tables_of(p)->targets[entry % MAX_QPS].number == number
               ? p
               : NULL;
}

/* Numbers come round again only after 2^24 others, so a stale one finds nobody. */
uint32_t directory_add(uint32_t index)
{
    struct target *target = &tables_of(self)->targets[index];
    for (int tries = 0; tries < DIRECTORY_SIZE; tries++) {
        uint32_t number = 0x100 + fabric->next_number++ % 0xfffe00;
        _Atomic uint64_t *place = &fabric->directory[number % DIRECTORY_SIZE];
        uint64_t old = *place;
        if (entry_owner(old))
            continue;
        target->number = number;
        if (atomic_compare_exchange_strong(place, &old,
                                           (uint64_t)number << 32 | slot_of(self) << 16 | index))
            return number;
    }
    return target->number = 0;
}

struct process *directory_find(uint32_t number, uint32_t *index)
{
    uint64_t entry = fabric->directory[number % DIRECTORY_SIZE];
    *index = entry % MAX_QPS;
    return entry >> 32 == number ? entry_owner(entry) : NULL;
}
