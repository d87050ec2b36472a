/* The handles by which commands name objects. */
#include "objects.h"

static const struct {
    const char *name;
    void (*release)(struct object *);
} types[] = {
    [OBJECT_QP] = {"queue pair", qp_release},
    [OBJECT_AH] = {"address handle", ah_release},
    [OBJECT_SRQ] = {"shared receive queue", srq_release},
    [OBJECT_CQ] = {"completion queue", cq_release},
    [OBJECT_MR] = {"memory region", mr_release},
    [OBJECT_PD] = {"protection domain", NULL},
};

static struct object **objects;
static uint32_t capacity, first_free = 1;

void *object_new(struct context *context, enum object_type type, size_t size)
{
    while (first_free < capacity && objects[first_free])
        first_free++;
    if (first_free >= capacity) {
        struct object **more = allocate((2 * capacity + 64) * sizeof *more);
        for (uint32_t i = 0; i < capacity; i++)
            more[i] = objects[i];
        free(objects);
        objects = more;
        capacity = 2 * capacity + 64;
    }
    struct object *object = objects[first_free] = allocate(size);
    *object = (struct object){.type = type, .context = context, .handle = first_free};
    return object;
}

void *object_find(struct context *context, enum object_type type, uint32_t handle)
{
    struct object *object = handle < capacity ? objects[handle] : NULL;
    if (object && object->type == type && object->context == context)
        return object;
    reject(EINVAL, "%s %u does not exist, or belongs to another context", types[type].name, handle);
    return NULL;
}

/* Takes what object_find gave. */
int object_destroy(struct object *object)
{
    if (!object)
        return EINVAL;
    if (object->users)
        return reject(EBUSY, "a %s is destroyed while %u objects still use it",
                      types[object->type].name, object->users);
    if (types[object->type].release)
        types[object->type].release(object);
    objects[object->handle] = NULL;
    first_free = MIN(first_free, object->handle);
    free(object);
    return 0;
}

unsigned objects_destroy_all(struct context *context)
{
    unsigned count = 0;
    for (enum object_type type = 0; type < COUNT_OF(types); type++)
        for (uint32_t i = 0; i < capacity; i++)
            if (objects[i] && objects[i]->context == context && objects[i]->type == type)
                count += object_destroy(objects[i]) == 0;
    return count;
}

void objects_forget(void)
{
    objects = NULL;
    capacity = 0;
    first_free = 1;
}
