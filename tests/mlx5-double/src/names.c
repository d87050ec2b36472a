/* The *_str helpers. Each gives the constant's own name. */
#include "objects.h"

#define LOOK_UP(names, value)                                                                      \
    ((size_t)(value) < sizeof names / sizeof *names && names[value] ? names[value] : "unknown")
#define WC(name) [IBV_WC_##name] = #name
#define EVENT(name) [IBV_EVENT_##name] = #name
#define NODE(name) [IBV_NODE_##name] = #name
#define PORT(name) [IBV_PORT_##name] = "PORT_" #name

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    /* clang-format off */
    static const char *const names[] = {
        WC(SUCCESS), WC(LOC_LEN_ERR), WC(LOC_QP_OP_ERR), WC(LOC_EEC_OP_ERR), WC(LOC_PROT_ERR),
        WC(WR_FLUSH_ERR), WC(MW_BIND_ERR), WC(BAD_RESP_ERR), WC(LOC_ACCESS_ERR),
        WC(REM_INV_REQ_ERR), WC(REM_ACCESS_ERR), WC(REM_OP_ERR), WC(RETRY_EXC_ERR),
        WC(RNR_RETRY_EXC_ERR), WC(LOC_RDD_VIOL_ERR), WC(REM_INV_RD_REQ_ERR), WC(REM_ABORT_ERR),
        WC(INV_EECN_ERR), WC(INV_EEC_STATE_ERR), WC(FATAL_ERR), WC(RESP_TIMEOUT_ERR),
        WC(GENERAL_ERR), WC(TM_ERR), WC(TM_RNDV_INCOMPLETE),
    };
    /* clang-format on */
    return LOOK_UP(names, status);
}

const char *ibv_event_type_str(enum ibv_event_type type)
{
    /* clang-format off */
    static const char *const names[] = {
        EVENT(CQ_ERR), EVENT(QP_FATAL), EVENT(QP_REQ_ERR), EVENT(QP_ACCESS_ERR), EVENT(COMM_EST),
        EVENT(SQ_DRAINED), EVENT(PATH_MIG), EVENT(PATH_MIG_ERR), EVENT(DEVICE_FATAL),
        EVENT(PORT_ACTIVE), EVENT(PORT_ERR), EVENT(LID_CHANGE), EVENT(PKEY_CHANGE),
        EVENT(SM_CHANGE), EVENT(SRQ_ERR), EVENT(SRQ_LIMIT_REACHED), EVENT(QP_LAST_WQE_REACHED),
        EVENT(CLIENT_REREGISTER), EVENT(GID_CHANGE), EVENT(WQ_FATAL),
    };
    /* clang-format on */
    return LOOK_UP(names, type);
}

const char *ibv_node_type_str(enum ibv_node_type type)
{
    static const char *const names[] = {NODE(CA),    NODE(SWITCH),    NODE(ROUTER),     NODE(RNIC),
                                        NODE(USNIC), NODE(USNIC_UDP), NODE(UNSPECIFIED)};
    return LOOK_UP(names, type);
}

const char *ibv_port_state_str(enum ibv_port_state state)
{
    static const char *const names[] = {PORT(NOP),   PORT(DOWN),   PORT(INIT),
                                        PORT(ARMED), PORT(ACTIVE), PORT(ACTIVE_DEFER)};
    return LOOK_UP(names, state);
}
