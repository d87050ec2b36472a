/* What each file offers the others, from the kernel's interface down to the wire. */
#pragma once

/* process.c */
extern unsigned generation;
void lock(void);
bool try_lock(void);
void unlock(void);
int process_start(void);
void *allocate(size_t size);

/* commands.c. A command returns an errno. */
struct call {
    struct context *context;
    bool extended;
    const void *in, *driver_in;
    void *out, *driver_out;
    size_t out_size, driver_out_size; /* of extended commands only */
};
typedef int command(const struct call *call);
int command_perform(struct context *context, const void *message);
const void *extended_form(const struct call *call);

/* methods.c */
int method_perform(struct context *context, void *message);

/* handles.c */
void *object_new(struct context *context, enum object_type type, size_t size);
void *object_find(struct context *context, enum object_type type, uint32_t handle);
int object_destroy(struct object *object);
unsigned objects_destroy_all(struct context *context);
void objects_forget(void);

/* device.c */
extern LIST_HEAD(contexts, context) contexts;
command query_device, query_port;
int context_open(int device);
struct mlx5_ib_alloc_ucontext_resp context_describe(const struct context *context);
int context_open_events(struct context *context, int *fd);
void context_close(struct context *context);
bool speed_known(uint64_t speed);
void ports_change(unsigned before, unsigned after);
void device_fail(unsigned port_index);

/* address.c */
command create_ah, destroy_ah;
void ah_release(struct object *object);
struct port port_at(const struct hardware *hardware, int device, unsigned number);
int port_find(struct context *context, unsigned number, struct port *out);
uint16_t port_lid(struct port port);
uint64_t node_guid(const struct hardware *hardware, int device);
unsigned gid_count(struct port port);
union ibv_gid gid_at(struct port port, unsigned index);
bool gid_is_v2(unsigned index);
bool gid_is_ipv4(unsigned index);
int path_prepare(struct port port, struct path *path, bool with_destination);
bool path_leads(struct port from, const struct path *path, struct port to);
bool same_partition(uint16_t one, uint16_t other);

/* memory.c */
command alloc_pd, dealloc_pd, reg_mr, dereg_mr;
void mr_release(struct object *object);
int ring_pin(struct context *context, struct pins *pins, uint64_t ring, size_t length,
             uint64_t record);
void ring_unpin(struct pins *pins);
void keys_forget(void);
const char *region_resolve(struct process *owner, uint32_t lkey, uint32_t pd, unsigned rights,
                           uint64_t *address, uint64_t length);

/* events.c */
command create_comp_channel;
struct channel *channel_open(bool asynchronous, int *fd);
struct channel *channel_hold(int fd);
void channel_release(struct channel *channel);
void channel_close(struct channel *channel);
ssize_t channel_read(struct channel *channel, void *out, size_t size);
void event_raise(struct channel *channel, struct subject *subject, enum ibv_event_type type);
void events_drop(struct channel *channel, struct subject *subject);

/* cq.c */
command create_cq, destroy_cq;
void cq_release(struct object *object);
void completion_scatter(struct completion *completion, const void *bytes, size_t length,
                        bool may_be_short);
void cq_push(struct cq *cq, struct qp *qp, struct completion *completion, uint8_t opcode,
             uint16_t index, enum ibv_wc_status status);
void cqs_notify(void);
bool cq_fail_newest(void);
void cqs_forget(void);

/* receive.c */
command create_srq, modify_srq, query_srq, destroy_srq;
void srq_release(struct object *object);
int rq_open_own(struct qp *qp);
void rq_close(struct rq *rq);
void rq_flush(struct qp *qp);
void receives_collect(void);
void receives_recover(void);
void receives_inspect(void);
void receives_forget(void);

/* qp.c, qp_state.c */
extern struct qp *qps[MAX_QPS];
command create_qp, modify_qp, query_qp, destroy_qp;
void qp_release(struct object *object);
void qp_renew(struct qp *qp);
void qp_clear(struct qp *qp);
void qp_fail(struct qp *qp);
void qps_notice_faults(void);

/* doorbell.c */
enum { REGISTER_BYTES = 512, STATIC_REGISTERS = 16, DOMAIN_REGISTERS = 510, SHARED_REGISTER = 4 };
size_t doorbell_pages_size(void);
void doorbell_attach(struct qp *qp);
void doorbell_detach(struct qp *qp);
void doorbells_listen(void);
void doorbells_inspect(uint64_t elapsed);
void doorbells_forget(void);

/* wqe.c */
enum ibv_wc_status request_decode(const struct qp *qp, uint32_t at, struct request *r);

/* requests.c */
void requests_accept(struct qp *qp, uint32_t blocks);
void requests_schedule(struct qp *qp);
void requests_discard(struct qp *qp);
uint64_t requests_advance(uint64_t now);
void requests_forget(void);

/* engine.c */
extern uint64_t activity; /* grows with everything that the NIC hears or completes */
uint64_t now_ns(void);
void engine_catch_up(void);
void engine_nudge(void);
bool engine_help(void);
_Noreturn void engine_serve(void);

/* responder.c: a completion status, or one of these */
enum {
    ANSWER_GONE = -1,   /* the target is dead, or can never be reached */
    ANSWER_SILENT = -2, /* it is not ready yet, or a port is down */
    ANSWER_RNR = -3,
    ANSWER_AGAIN = -4,
};
int respond(struct transfer *t);

/* atomic.c */
enum copy atomic_apply(const struct transfer *t, struct port port, uint64_t address, void *reply);
