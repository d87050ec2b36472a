/* Each test runs in a process of its own, under a deadline, and must account for every rejection.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

void test_register(const char *name, void (*body)(void));
#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        test_register(#name, name);                                                                \
    }                                                                                              \
    static void name(void)

void check(bool holds, const char *text, const char *file, int line);
#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)

/* True if exactly one rejection was counted since the last call, and printed with these words. */
bool rejected_for(const char *words);
#define REJECTED(condition, words) (CHECK(condition), CHECK(rejected_for(words)))

/* Waits for the condition; the test's deadline bounds it. */
void pause_briefly(void);
#define UNTIL(condition)                                                                           \
    while (!(condition))                                                                           \
    pause_briefly()

void set(const char *name, const char *value);
uint64_t count(const char *name);

/* As fork, but the child dies with its parent. */
pid_t spawn(void);
void *shared_memory(size_t size);
void stop(pid_t child);
void kill_and_reap(pid_t child);
bool succeeded(pid_t child);
