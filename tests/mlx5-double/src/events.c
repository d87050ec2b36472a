/* Asynchronous events and completion channels. A descriptor is readable while its queue is not
 * empty, and each event taken counts against its object until it is acknowledged. */
#include "objects.h"
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct event {
    TAILQ_ENTRY(event) link;
    void *object;
    enum ibv_event_type type;
    unsigned *unacked;
};

int events_open(struct events *events)
{
    TAILQ_INIT(&events->queue);
    events->fd = eventfd(0, EFD_CLOEXEC);
    return events->fd < 0 ? errno : 0;
}

void events_push(struct events *events, void *object, enum ibv_event_type type, unsigned *unacked)
{
    struct event *event = allocate(sizeof *event);
    *event = (struct event){.object = object, .type = type, .unacked = unacked};
    TAILQ_INSERT_TAIL(&events->queue, event, link);
    eventfd_write(events->fd, 1);
}

void event_raise(struct ibv_context *context, void *object, enum ibv_event_type type,
                 unsigned *unacked)
{
    events_push(&context_of(context)->events, object, type, unacked);
}

static void events_remove(struct events *events, struct event *event)
{
    eventfd_t count;
    TAILQ_REMOVE(&events->queue, event, link);
    free(event);
    if (TAILQ_EMPTY(&events->queue))
        eventfd_read(events->fd, &count);
}

void events_drop(struct events *events, void *object)
{
    for (struct event *event = TAILQ_FIRST(&events->queue), *next; event; event = next) {
        next = TAILQ_NEXT(event, link);
        if (event->object == object)
            events_remove(events, event);
    }
}

static bool events_pop(struct ibv_context *context, struct events *events, struct event *out)
{
    for (;;) {
        {
            ENTER(context, false);
            struct event *event = TAILQ_FIRST(&events->queue);
            if (event) {
                *out = *event;
                ++*event->unacked;
                events_remove(events, event);
                return true;
            }
        }
        if (fcntl(events->fd, F_GETFL) & O_NONBLOCK) {
            errno = EAGAIN;
            return false;
        }
        if (poll(&(struct pollfd){.fd = events->fd, .events = POLLIN}, 1, -1) < 0)
            return false;
    }
}

static void acknowledge(unsigned *unacked, unsigned count)
{
    lock();
    if (count > *unacked)
        reject(EINVAL, "%u events acknowledged, but only %u were taken", count, *unacked);
    else
        *unacked -= count;
    unlock();
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *out)
{
    struct event event;
    if (!events_pop(context, &context_of(context)->events, &event))
        return -1;
    *out = (struct ibv_async_event){.element.qp = event.object, .event_type = event.type};
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type == IBV_EVENT_CQ_ERR)
        acknowledge(&OUTER(cq, ibv, event->element.cq)->unacked_async, 1);
    else if (event->event_type == IBV_EVENT_SRQ_LIMIT_REACHED)
        acknowledge(&OUTER(srq, ibv, event->element.srq)->unacked, 1);
    else
        acknowledge(&OUTER(qp, ex, event->element.qp)->unacked, 1);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    ENTER(context, NULL);
    struct channel *channel = allocate(sizeof *channel);
    if (events_open(&channel->events)) {
        free(channel);
        return NULL;
    }
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = channel->events.fd};
    context_of(context)->users++;
    return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    ENTER(channel->context, EINVAL);
    if (channel->refcnt)
        return reject(EBUSY, "ibv_destroy_comp_channel: %d completion queues still use it",
                      channel->refcnt);
    close(channel->fd);
    context_of(channel->context)->users--;
    free(OUTER(channel, ibv, channel));
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct event event;
    if (!events_pop(channel->context, &OUTER(channel, ibv, channel)->events, &event))
        return -1;
    *cq = event.object;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    acknowledge(&OUTER(cq, ibv, cq)->unacked_events, count);
}
