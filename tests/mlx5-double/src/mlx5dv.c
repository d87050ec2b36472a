/* libmlx5: the direct-verbs entry points. All state lives in the double's libibverbs. */
#include "objects.h"

bool mlx5dv_is_supported(struct ibv_device *device)
{
    return strncmp(device->name, "mlx5_", 5) == 0;
}

/* None of the optional groups is reported, so comp_mask comes back empty. */
int mlx5dv_query_device(struct ibv_context *context, struct mlx5dv_context *attr)
{
    if (!mlx5dv_is_supported(context->device))
        return EOPNOTSUPP;
    attr->version = 0;
    attr->flags = MLX5DV_CONTEXT_FLAGS_CQE_V1;
    attr->comp_mask = 0;
    return 0;
}

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                                struct mlx5dv_qp_init_attr *dv)
{
    return mlx5_double_create_qp(context, init, dv);
}

struct mlx5dv_qp_ex *mlx5dv_qp_ex_from_ibv_qp_ex(struct ibv_qp_ex *ex)
{
    return &OUTER(qp, ex, ex)->dv;
}

int mlx5dv_init_obj(struct mlx5dv_obj *object, uint64_t types)
{
    return mlx5_double_init_obj(object, types);
}
