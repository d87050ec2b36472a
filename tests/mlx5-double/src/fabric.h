/* The state that processes share, and the rules for touching another process's part of it.
 *
 * All zeroes is a valid fabric. An initiator does the responder's work itself, during a "visit"
 * to the target process, and publishes each step with one compare-and-swap. So a process that is
 * killed or stopped at any instruction leaves nothing half done that another must wait for. */
#pragma once

#include <infiniband/mlx5dv.h>
#include <stdatomic.h>
#include <sys/uio.h>

/* Valgrind cannot map the fabric of so many. */
#ifndef MAX_PROCESSES
#define MAX_PROCESSES 256
#endif

enum {
    MAX_HOSTS = 16,
    MAX_DEVICES = 4,
    MAX_QPS = 1 << 14,
    MAX_MRS = 1 << 16,
    DIRECTORY_SIZE = 1 << 18,
    ATOMIC_LOCKS = 128,
    ARENA_SIZE = 500 << 20,
};

enum qp_kind { KIND_RC, KIND_DCT, KIND_DCI, KIND_UD };

/* The low byte of a gate. The rest is an epoch, which changes at each reset. */
enum phase { NOT_READY, OPEN, CLOSED, FAULT_ACCESS, FAULT_REQUEST, FAULT_RECEIVE };
#define PHASE_BITS 0xffull

/* All of a port's addresses follow from this. */
struct port {
    uint8_t host, device, index, subnet;
    bool roce;
};

/* Where packets are sent, from a queue pair's attributes or from a request's address vector. */
struct path {
    union ibv_gid gid;
    uint16_t lid;
    uint8_t mac[6], source_gid, service_level, traffic_class, hop_limit;
    bool global;
};

/* What a queue pair shows to initiators. */
struct target_attr {
    enum qp_kind kind;
    struct port port;
    struct path path;
    uint32_t pd, access, ring, peer_number, psn;
    uint16_t pkey;
    uint8_t mtu, rd_atomic, rnr_timer;
    uint8_t scatter; /* sends of up to this many bytes arrive in the completion */
    uint64_t key;    /* a DCT's access key, or a Q_Key */
};

struct target {
    _Atomic uint32_t number;
    _Atomic uint64_t gate;
    struct target_attr attr;
};

struct region {
    _Atomic uint32_t lkey; /* 0 while the entry is free */
    uint32_t pd, access;
    uint64_t iova, length, host;
};
#define RKEY_BIT 0x8000u

/* A receive's state is its turn in the queue (32 bits), who claimed it (30) and one of these. */
enum { RECEIVE_IDLE, RECEIVE_CLAIMED, RECEIVE_RETURNED, RECEIVE_STATE_BITS };

/* What a sender leaves for the owner of a receive to make a completion of. */
struct receive {
    _Atomic uint64_t state;
    uint64_t gate;
    uint32_t ring, next; /* arena offsets */
    uint32_t qp_index, source, length, imm;
    uint16_t source_lid;
    uint8_t status, opcode;
    bool solicited, scattered, arrived;
    uint8_t bytes[64];
};

/* The NIC's view of a receive queue. The entries and the doorbell record are in the owner's own
 * memory, where senders read them. */
struct ring {
    _Atomic uint64_t cursor;  /* the turn (32 bits) and index (16) of the next entry */
    _Atomic uint32_t touched; /* no receive from this index on was ever claimed */
    _Atomic bool starved, has_returned;
    bool linked; /* a shared queue is a list, and a queue pair's own one a circle */
    uint32_t capacity, stride, pd;
    uint64_t entries, record;
    struct rq *owner; /* means something only in the owning process; NULL once destroyed */
    struct receive receives[];
};

enum { AWAKE, ASLEEP };

struct process {
    _Alignas(128) _Atomic uint32_t life; /* a robust futex: the kernel clears it at death */
    _Atomic uint32_t tid, incarnation;
    _Atomic uint32_t sleep; /* the engine thread's futex */
    _Atomic uint32_t inbox; /* a stack of filled receives */
    _Atomic bool attention; /* a gate has faulted or a ring has starved */
    _Atomic uint32_t collections_begun, collections_ended; /* of the inbox */
    _Atomic uint8_t down;                                  /* a bit for each port */

    _Alignas(64) _Atomic uint32_t visiting; /* slot + 1 */
    _Atomic uint32_t visitor_tid, ticket;
    _Atomic bool revoked;
    struct { /* the remote iovec of the copy under way; see visit.c */
        void *base;
        _Atomic size_t length;
    } window;
};

struct tables {
    struct target targets[MAX_QPS];
    struct region regions[MAX_MRS];
    _Alignas(64) char arena[ARENA_SIZE];
};

_Static_assert(sizeof(struct tables) % 65536 == 0, "whole pages, so that they can be given back");

struct fabric {
    struct tables tables[MAX_PROCESSES];
    _Atomic uint32_t slots_used, next_number, next_key;
    _Atomic uint64_t atomic_locks[MAX_HOSTS][MAX_DEVICES][ATOMIC_LOCKS];
    _Atomic uint64_t directory[DIRECTORY_SIZE];
    struct process processes[MAX_PROCESSES];
};

extern struct fabric *fabric;
extern struct process *self;

static inline uint32_t slot_of(const struct process *p)
{
    return p - fabric->processes;
}
static inline struct tables *tables_of(const struct process *p)
{
    return &fabric->tables[slot_of(p)];
}
static inline void *arena_at(const struct process *p, uint32_t offset)
{
    return tables_of(p)->arena + offset;
}
static inline uint32_t arena_offset(const struct process *p, const void *at)
{
    return (const char *)at - tables_of(p)->arena;
}

/* fabric.c */
int fabric_join(void);
bool process_alive(const struct process *p);
void process_wake(struct process *p);
uint32_t directory_add(uint32_t index);
struct process *directory_find(uint32_t number, uint32_t *index);

/* arena.c */
uint32_t arena_take(size_t size);
void arena_give(uint32_t offset);
void arena_forget(void);

/* visit.c */
bool thread_runs(uint32_t tid);
enum copy { COPIED, COPY_REVOKED, COPY_DEAD, COPY_FAILED };
enum direction { FROM_TARGET, TO_TARGET };
void visit_begin(struct process *target);
void visit_end(void);
enum copy visit_copy(enum direction direction, const struct iovec *local, int count,
                     uint64_t remote, size_t length);
enum copy visit_peek(void *out, uint64_t remote, size_t length);
bool own_copy(enum direction direction, const struct iovec *local, int count, void *bytes,
              size_t length);
void visit_lock(_Atomic uint64_t *word);
void visit_unlock(_Atomic uint64_t *word);
bool visitors_expel(void);

/* ring.c */
enum { MAX_RECEIVE_BYTES = 512 };
enum claim { CLAIMED, CLAIM_EMPTY, CLAIM_INTERRUPTED, CLAIM_CORRUPT };
enum claim ring_claim(struct ring *ring, struct receive **out, void *entry);
void ring_return(struct ring *ring, struct receive *receive);
struct receipt {
    struct process *owner;
    uint32_t collection;
};
struct receipt ring_deliver(struct process *owner, struct receive *receive);
bool ring_collected(struct receipt receipt);
bool claimant_dead(uint64_t state);
