/* The C library's calls on descriptors. Those of a device node or an event channel end here, and
 * all others pass through at the cost of one look into a table. */
#include "files.h"
#include <linux/netlink.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <signal.h>
#include <stdarg.h>

enum { MAX_FDS = 1 << 20 };
static struct file *_Atomic files[MAX_FDS];

/* The signal for O_ASYNC, which nobody turns on for these files, serves to recognise them. */
enum { MARK = SIGSTKFLT };

struct file *file_add(int fd, struct file file)
{
    if (fd >= MAX_FDS) {
        decline(EMFILE, "more than %d descriptors", MAX_FDS);
        abort();
    }
    struct file *kept = allocate(sizeof *kept);
    *kept = file;
    kept->opener = getpid();
    fcntl(fd, F_SETSIG, MARK);
    return files[fd] = kept;
}

/* An entry outlives its file if a child closes it, or close_range or dup2 does. */
struct file *file_at(int fd)
{
    struct file *file = fd >= 0 && fd < MAX_FDS ? files[fd] : NULL;
    return file && fcntl(fd, F_GETSIG) == MARK ? file : NULL;
}

static struct file *file_of_type(int fd, unsigned type)
{
    struct file *file = file_at(fd);
    return file && file->type == type ? file : NULL;
}

/* A child leaves the table alone, since after vfork it is still the parent's. */
void file_remove(int fd)
{
    struct file *file = file_at(fd);
    if (!file || file->opener != getpid())
        return;
    files[fd] = NULL;
    lock();
    if (file->type == FILE_NODE)
        context_close(file->context);
    if (file->type == FILE_CHANNEL)
        channel_close(file->channel);
    unlock();
    free(file);
}

static int check_opener(const struct file *file)
{
    return file->opener == getpid() ? 0
                                    : reject(EACCES, "an object of the parent was used after fork");
}

static ssize_t outcome(int error, ssize_t success)
{
    if (error)
        errno = error;
    return error ? -1 : success;
}

EXPORT int close(int fd)
{
    file_remove(fd);
    return next()->close(fd);
}

EXPORT ssize_t write(int fd, const void *data, size_t size)
{
    struct file *node = file_of_type(fd, FILE_NODE);
    if (!node)
        return next()->write(fd, data, size);
    return outcome(check_opener(node) ?: command_perform(node->context, data), size);
}

EXPORT ssize_t read(int fd, void *data, size_t size)
{
    struct file *file = file_of_type(fd, FILE_CHANNEL);
    if (!file)
        return next()->read(fd, data, size);
    return outcome(check_opener(file), 0) ?: channel_read(file->channel, data, size);
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    struct file *node = request == RDMA_VERBS_IOCTL ? file_of_type(fd, FILE_NODE) : NULL;
    if (!node)
        return next()->ioctl(fd, request, argument);
    return outcome(check_opener(node) ?: method_perform(node->context, argument), 0);
}

/* Without netlink, libibverbs looks for devices in sysfs, and so misses the host's own. */
EXPORT int socket(int family, int type, int protocol)
{
    if (family == AF_NETLINK && protocol == NETLINK_RDMA)
        return outcome(EPROTONOSUPPORT, 0);
    return next()->socket(family, type, protocol);
}

/* libibverbs would have learnt this from netlink. */
EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}
