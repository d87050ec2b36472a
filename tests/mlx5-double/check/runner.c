/* Runs the tests on one fabric, and shows a test's standard error only if it fails. */
#include "runner.h"
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_TESTS = 128, DEADLINE_SECONDS = 120 };

static struct {
    const char *name;
    void (*body)(void);
} tests[MAX_TESTS];
static int test_count;
static uint64_t rejections_seen;
static off_t log_seen;

void test_register(const char *name, void (*body)(void))
{
    CHECK(test_count < MAX_TESTS);
    tests[test_count].name = name;
    tests[test_count++].body = body;
}

void check(bool holds, const char *text, const char *file, int line)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
        _exit(1);
    }
}

void set(const char *name, const char *value)
{
    int (*function)(const char *, const char *) = dlsym(RTLD_DEFAULT, "mlx5_double_set");
    CHECK(function && function(name, value) == 0);
}

uint64_t count(const char *name)
{
    uint64_t (*function)(const char *) = dlsym(RTLD_DEFAULT, "mlx5_double_count");
    CHECK(function != NULL);
    return function(name);
}

static const char *unread_log(int fd)
{
    static char text[1 << 16];
    ssize_t length = pread(fd, text, sizeof text - 1, log_seen);
    CHECK(length >= 0);
    text[length] = 0;
    return text;
}

bool rejected_for(const char *words)
{
    const char *text = unread_log(STDERR_FILENO);
    log_seen += strlen(text);
    return count("rejections") == ++rejections_seen && strstr(text, words);
}

void pause_briefly(void)
{
    usleep(20);
}

pid_t spawn(void)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(DEADLINE_SECONDS);
    }
    return child;
}

void *shared_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void stop(pid_t child)
{
    int status;
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child &&
          WIFSTOPPED(status));
}

void kill_and_reap(pid_t child)
{
    int status;
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child && WIFSIGNALED(status));
}

bool succeeded(pid_t child)
{
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

static bool run(int n)
{
    int log = memfd_create("log", 0);
    pid_t child = spawn();
    if (child == 0) {
        dup2(log, STDERR_FILENO);
        tests[n].body();
        CHECK(count("rejections") == rejections_seen);
        _exit(0);
    }
    bool passed = succeeded(child);
    printf("%s %s\n%s", passed ? "ok    " : "FAILED", tests[n].name, passed ? "" : unread_log(log));
    fflush(stdout);
    close(log);
    return passed;
}

int main(int argc, char **argv)
{
    char fabric[64];
    int passed = 0, failed = 0;
    snprintf(fabric, sizeof fabric, "/proc/self/fd/%d", memfd_create("fabric", 0));
    setenv("MLX5_DOUBLE_FABRIC", fabric, 1);
    set("ABORT", "0"); /* which also shows that the double is loaded */
    for (int n = 0; n < test_count; n++)
        if (argc < 2 || strstr(tests[n].name, argv[1]))
            ++*(run(n) ? &passed : &failed);
    printf("%d passed, %d failed\n", passed, failed);
    return failed || !passed;
}
