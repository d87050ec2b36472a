/* The files that the double stands in for, and the C library's own versions of what it replaces. */
#pragma once

#undef _FORTIFY_SOURCE /* its inline functions would clash with ours */
#include "objects.h"
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { NODE_MAJOR = 231, FIRST_NODE_MINOR = 192, MAX_PATH = 256 };

/* A descriptor that means more to the double than to the real kernel. */
struct file {
    enum { FILE_NODE, FILE_CHANNEL, FILE_DIRECTORY } type;
    pid_t opener;
    int device;
    struct context *context;
    struct channel *channel;
    char path[MAX_PATH];
    unsigned listed;
    struct dirent entry;
};

/* descriptors.c */
struct file *file_add(int fd, struct file file);
struct file *file_at(int fd);
void file_remove(int fd);

/* sysfs.c */
struct entry {
    enum { ENTRY_FOREIGN, ENTRY_ABSENT, ENTRY_TEXT, ENTRY_DIRECTORY, ENTRY_NODE } type;
    int device, host;
    char text[80], real_path[MAX_PATH];
};
void sysfs_find(const char *path, struct entry *entry);
bool sysfs_list(const char *path, unsigned n, char *name, size_t size);

/* next.c */
char *__realpath_chk(const char *path, char *resolved, size_t size);
/* clang-format off */
#define REPLACED(X)                                                                                \
    X(openat) X(close) X(read) X(write) X(ioctl) X(socket) X(access) X(statx) X(__realpath_chk)    \
    X(opendir) X(readdir) X(closedir) X(sched_yield) X(nanosleep) X(clock_nanosleep) X(usleep)     \
    X(poll) X(ppoll) X(epoll_wait) X(epoll_pwait)
/* clang-format on */
#define DECLARE_NEXT(name) typeof(name) *name;
const struct next {
    REPLACED(DECLARE_NEXT)
} * next(void);
