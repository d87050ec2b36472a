/* What the real librdmacm imports besides the verbs. It binds at load, so a program linked with it
 * needs these to start. The double has no connection manager: a call to any of them is refused. */
#include "objects.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define REFUSE() reject(EOPNOTSUPP, "%s is not part of the double", __func__)

const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}

/* The devices have no files there. */
int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t size)
{
    errno = ENOENT;
    return -1;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return REFUSE();
}
int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return REFUSE();
}
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return REFUSE();
}
int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return REFUSE();
}
void ibv_copy_ah_attr_from_kern(void *to, void *from)
{
    REFUSE();
}
void ibv_copy_qp_attr_from_kern(void *to, void *from)
{
    REFUSE();
}
void ibv_copy_path_rec_from_kern(void *to, void *from)
{
    REFUSE();
}
