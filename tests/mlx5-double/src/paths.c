/* The C library's calls on paths. The double's part of /sys and /dev exists only here: a text
 * becomes a memfd, and a directory is a descriptor of the root that remembers another name. */
#include "files.h"
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>

#define ALIAS(name) __attribute__((alias(#name)))

static int fail(int error)
{
    errno = error;
    return -1;
}

static void describe(const struct entry *entry, struct stat *status)
{
    /* libibverbs takes a device whose time has changed for a new one, and reads its GUID anew. */
    *status = (struct stat){.st_nlink = 1, .st_mtime = 1 + entry->host};
    status->st_mode = entry->type == ENTRY_NODE        ? S_IFCHR | 0666
                      : entry->type == ENTRY_DIRECTORY ? S_IFDIR | 0555
                                                       : S_IFREG | 0444;
    if (entry->type == ENTRY_NODE)
        status->st_rdev = makedev(NODE_MAJOR, FIRST_NODE_MINOR + entry->device);
}

static int open_text(const char *text)
{
    int fd = memfd_create("sysfs", MFD_CLOEXEC);
    if (fd >= 0 && pwrite(fd, text, strlen(text), 0) < 0) {
        close(fd);
        return fail(EIO);
    }
    return fd;
}

static int name_directory(int fd, const char *path)
{
    if (fd >= 0)
        snprintf(file_add(fd, (struct file){.type = FILE_DIRECTORY})->path, MAX_PATH, "%.*s",
                 MAX_PATH - 1, path);
    return fd;
}

static int open_at(int directory, const char *path, int flags, mode_t mode)
{
    char joined[2 * MAX_PATH];
    struct file *parent = file_at(directory);
    if (parent && parent->type == FILE_DIRECTORY && path[0] != '/') {
        snprintf(joined, sizeof joined, "%s/%s", parent->path, path);
        path = joined;
    }
    struct entry entry;
    sysfs_find(path, &entry);
    switch (entry.type) {
    case ENTRY_FOREIGN: return next()->openat(directory, path, flags, mode);
    case ENTRY_NODE: return context_open(entry.device);
    case ENTRY_TEXT: return flags & O_ACCMODE ? fail(EACCES) : open_text(entry.text);
    case ENTRY_DIRECTORY: return name_directory(next()->openat(AT_FDCWD, "/", flags), path);
    default: return fail(ENOENT);
    }
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;                        \
        mode_t mode = creates ? va_arg(rest, mode_t) : 0;                                          \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

EXPORT int open(const char *path, int flags, ...)
{
    return open_at(AT_FDCWD, path, flags, MODE_AFTER(flags));
}

EXPORT int openat(int directory, const char *path, int flags, ...)
{
    return open_at(directory, path, flags, MODE_AFTER(flags));
}

EXPORT int stat(const char *path, struct stat *status)
{
    struct entry entry;
    sysfs_find(path, &entry);
    if (entry.type == ENTRY_FOREIGN)
        return fstatat(AT_FDCWD, path, status, 0);
    describe(&entry, status);
    return entry.type == ENTRY_ABSENT ? fail(ENOENT) : 0;
}

EXPORT int fstat(int fd, struct stat *status)
{
    struct file *file = file_at(fd);
    if (!file || file->type != FILE_NODE)
        return fd < 0 ? fail(EBADF) : fstatat(fd, "", status, AT_EMPTY_PATH);
    describe(&(struct entry){.type = ENTRY_NODE, .device = file->device}, status);
    return 0;
}

EXPORT int statx(int directory, const char *path, int flags, unsigned mask, struct statx *out)
{
    struct entry entry;
    struct stat status;
    sysfs_find(path, &entry);
    if (entry.type == ENTRY_FOREIGN)
        return next()->statx(directory, path, flags, mask, out);
    describe(&entry, &status);
    *out =
        (struct statx){.stx_mask = STATX_BASIC_STATS, .stx_mode = status.st_mode, .stx_nlink = 1};
    return entry.type == ENTRY_ABSENT ? fail(ENOENT) : 0;
}

EXPORT int access(const char *path, int mode)
{
    struct entry entry;
    sysfs_find(path, &entry);
    if (entry.type == ENTRY_FOREIGN)
        return next()->access(path, mode);
    return entry.type == ENTRY_ABSENT ? fail(ENOENT) : 0;
}

EXPORT char *__realpath_chk(const char *path, char *resolved, size_t size)
{
    struct entry entry;
    sysfs_find(path, &entry);
    if (entry.type == ENTRY_FOREIGN)
        return next()->__realpath_chk(path, resolved, size);
    if (entry.type != ENTRY_ABSENT)
        return resolved ? strcpy(resolved, entry.real_path) : strdup(entry.real_path);
    errno = ENOENT;
    return NULL;
}

EXPORT char *realpath(const char *path, char *resolved)
{
    return __realpath_chk(path, resolved, PATH_MAX);
}

EXPORT DIR *opendir(const char *path)
{
    struct entry entry;
    sysfs_find(path, &entry);
    if (entry.type == ENTRY_FOREIGN)
        return next()->opendir(path);
    if (entry.type != ENTRY_DIRECTORY) {
        errno = entry.type == ENTRY_ABSENT ? ENOENT : ENOTDIR;
        return NULL;
    }
    DIR *stream = next()->opendir("/");
    if (stream)
        name_directory(dirfd(stream), path);
    return stream;
}

EXPORT struct dirent *readdir(DIR *stream)
{
    struct file *file = file_at(dirfd(stream));
    if (!file || file->type != FILE_DIRECTORY)
        return next()->readdir(stream);
    struct dirent *entry = &file->entry;
    entry->d_ino = ++file->listed;
    return sysfs_list(file->path, file->listed - 1, entry->d_name, sizeof entry->d_name) ? entry
                                                                                         : NULL;
}

EXPORT int closedir(DIR *stream)
{
    DIR *volatile given = stream; /* glibc forgives NULL, which its header tells us to rule out */
    if (given)
        file_remove(dirfd(stream));
    return next()->closedir(stream);
}

/* The same calls, as programs make them that are fortified, or built for large files or for
 * glibc before 2.33. */
EXPORT int open64(const char *path, int flags, ...) ALIAS(open);
EXPORT int openat64(int directory, const char *path, int flags, ...) ALIAS(openat);

EXPORT int __open_2(const char *path, int flags)
{
    return open_at(AT_FDCWD, path, flags, 0);
}
EXPORT int __open64_2(const char *path, int flags) ALIAS(__open_2);

EXPORT struct dirent64 *readdir64(DIR *stream)
{
    return (struct dirent64 *)readdir(stream);
}

EXPORT int stat64(const char *path, struct stat64 *status)
{
    return stat(path, (struct stat *)status);
}

EXPORT int fstat64(int fd, struct stat64 *status)
{
    return fstat(fd, (struct stat *)status);
}

EXPORT int __xstat(__attribute__((unused)) int version, const char *path, struct stat *status)
{
    return stat(path, status);
}
EXPORT int __xstat64(int version, const char *path, struct stat *status) ALIAS(__xstat);

EXPORT int __fxstat(__attribute__((unused)) int version, int fd, struct stat *status)
{
    return fstat(fd, status);
}
EXPORT int __fxstat64(int version, int fd, struct stat *status) ALIAS(__fxstat);
