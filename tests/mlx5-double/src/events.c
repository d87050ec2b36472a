/* The descriptors of asynchronous events and of completion events. Each is an eventfd that is
 * readable while its queue is not empty, and whose read() is answered from that queue. */
#include "files.h"
#include <sys/eventfd.h>

struct event {
    TAILQ_ENTRY(event) link;
    struct subject *subject;
    enum ibv_event_type type;
};

struct channel {
    int fd; /* -1 once the program has closed it */
    bool asynchronous;
    unsigned holders;
    TAILQ_HEAD(, event) queue;
};

struct channel *channel_open(bool asynchronous, int *fd)
{
    if ((*fd = eventfd(0, EFD_CLOEXEC)) < 0)
        return NULL;
    struct channel *channel = allocate(sizeof *channel);
    *channel = (struct channel){.fd = *fd, .asynchronous = asynchronous, .holders = 1};
    TAILQ_INIT(&channel->queue);
    file_add(*fd, (struct file){.type = FILE_CHANNEL, .channel = channel});
    return channel;
}

int create_comp_channel(const struct call *call)
{
    int fd;
    if (!channel_open(false, &fd))
        return errno;
    ((struct ib_uverbs_create_comp_channel_resp *)call->out)->fd = fd;
    return 0;
}

struct channel *channel_hold(int fd)
{
    struct file *file = file_at(fd);
    if (!file || file->type != FILE_CHANNEL)
        return NULL;
    file->channel->holders++;
    return file->channel;
}

void channel_release(struct channel *channel)
{
    if (--channel->holders == 0)
        free(channel);
}

static void remove_event(struct channel *channel, struct event *event)
{
    eventfd_t count;
    TAILQ_REMOVE(&channel->queue, event, link);
    free(event);
    if (TAILQ_EMPTY(&channel->queue))
        eventfd_read(channel->fd, &count);
}

void channel_close(struct channel *channel)
{
    events_drop(channel, NULL);
    channel->fd = -1;
    channel_release(channel);
}

void event_raise(struct channel *channel, struct subject *subject, enum ibv_event_type type)
{
    if (channel->fd < 0)
        return;
    struct event *event = allocate(sizeof *event);
    *event = (struct event){.subject = subject, .type = type};
    TAILQ_INSERT_TAIL(&channel->queue, event, link);
    eventfd_write(channel->fd, 1);
}

/* Those of one subject, or all. */
void events_drop(struct channel *channel, struct subject *subject)
{
    for (struct event *event = TAILQ_FIRST(&channel->queue), *later; event; event = later) {
        later = TAILQ_NEXT(event, link);
        if (!subject || event->subject == subject)
            remove_event(channel, event);
    }
}

static bool take_event(struct channel *channel, struct ib_uverbs_async_event_desc *out)
{
    lock();
    struct event *event = TAILQ_FIRST(&channel->queue);
    bool found = event;
    if (found) {
        *out = (struct ib_uverbs_async_event_desc){.element = event->subject->name,
                                                   .event_type = event->type};
        event->subject->taken++;
        remove_event(channel, event);
    }
    unlock();
    return found;
}

/* A completion event is the first field of an asynchronous one. */
ssize_t channel_read(struct channel *channel, void *out, size_t size)
{
    struct ib_uverbs_async_event_desc event;
    size_t needed = channel->asynchronous ? sizeof event : sizeof(struct ib_uverbs_comp_event_desc);
    if (size < needed) {
        errno = EINVAL;
        return -1;
    }
    while (!take_event(channel, &event)) {
        if (fcntl(channel->fd, F_GETFL) & O_NONBLOCK) {
            errno = EAGAIN;
            return -1;
        }
        if (poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1) < 0)
            return -1;
    }
    memcpy(out, &event, needed);
    return needed;
}
