/* Verbs objects set up the right way, for tests to use or to spoil in one respect. */
#pragma once

#include "runner.h"
#include <infiniband/mlx5dv.h>

enum { BUFFER = 1 << 16, DEPTH = 16, INLINE = 64, SGES = 2, DC_KEY = 0x5eed };
enum {
    RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
             IBV_ACCESS_REMOTE_ATOMIC
};
enum kind { RC, DCT, DCI };

struct address {
    struct ibv_ah_attr path;
    uint32_t dct, rkey;
    uint64_t buffer, key;
};

struct node {
    struct ibv_context *context;
    uint8_t port;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *sent, *received;
    struct ibv_srq *srq;
    struct ibv_qp *dct;
    struct ibv_mr *mr;
    uint64_t *words;
    struct address address;
};

/* A queue pair, with where its requests go and which local memory they use. */
struct link {
    struct node *node;
    struct ibv_qp *qp, *peer;
    struct ibv_qp_ex *ex;
    struct mlx5dv_qp_ex *dv;
    struct ibv_ah *ah;
    struct address to;
    struct ibv_sge local;
    uint64_t compare_add, swap, next_id;
};

struct recipe {
    struct ibv_qp_init_attr_ex init;
    struct mlx5dv_qp_init_attr dv;
};

struct node *node_open(int device);
struct node *node_open_port(int device, int port);
struct recipe recipe_for(struct node *node, enum kind kind);
struct ibv_qp *create(struct node *node, struct recipe recipe);
int mask_for(enum kind kind, enum ibv_qp_state state);
struct ibv_qp_attr attr_for(const struct node *node, enum ibv_qp_state state);
int move(struct ibv_qp *qp, enum ibv_qp_state state);
void bring_up(struct ibv_qp *qp, enum kind kind, struct ibv_qp_attr attr);
struct link link_over(struct node *node, struct ibv_qp *qp, struct address to);
void connect_to(struct node *node, struct ibv_qp *qp, struct node *peer, struct ibv_qp *peer_qp);
struct link dc_link(struct node *node, struct address to);
struct link rc_link_from(struct node *node, struct recipe recipe, struct node *peer,
                         struct recipe peer_recipe);
struct link link_between(enum kind kind, struct node *node, struct node *peer);

/* Through ibv_post_send on RC and the builders on DC. */
int post(struct link *link, enum ibv_wr_opcode opcode, unsigned flags);
int post_receive(struct node *node, uint64_t word, uint32_t length);
struct ibv_wc next_completion(struct ibv_cq *cq);
enum ibv_wc_status perform(struct link *link, enum ibv_wr_opcode opcode);
bool readable(int fd, int milliseconds);
struct ibv_async_event next_event(struct node *node);

/* A test whose body runs once on RC and once on DC, from node `a` over link `l` to node `b`. */
#define LINK_TEST(name)                                                                            \
    static void name(enum kind kind, struct node *a, struct node *b, struct link *l);              \
    TEST(rc_##name)                                                                                \
    {                                                                                              \
        with_link(RC, name);                                                                       \
    }                                                                                              \
    TEST(dc_##name)                                                                                \
    {                                                                                              \
        with_link(DCI, name);                                                                      \
    }                                                                                              \
    static void name(__attribute__((unused)) enum kind kind,                                       \
                     __attribute__((unused)) struct node *a,                                       \
                     __attribute__((unused)) struct node *b, struct link *l)
void with_link(enum kind kind,
               void (*body)(enum kind, struct node *, struct node *, struct link *));
