/* The process-wide lock, the start of the engine thread, and a fresh start after fork. */
#include "objects.h"
#include <semaphore.h>
#include <signal.h>
#include <sys/prctl.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
unsigned generation;

void lock(void)
{
    pthread_mutex_lock(&mutex);
}

void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

bool try_lock(void)
{
    return pthread_mutex_trylock(&mutex) == 0;
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory) {
        decline(ENOMEM, "out of memory");
        abort();
    }
    return memory;
}

static void forget_parent(void)
{
    if (self) {
        generation++;
        self = NULL;
        counts = (struct counts){0};
        memset(qps, 0, sizeof qps);
        LIST_INIT(&contexts);
        objects_forget();
        keys_forget();
        arena_forget();
        cqs_forget();
        receives_forget();
        doorbells_forget();
        requests_forget();
    }
    unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock, unlock, forget_parent);
}

static sem_t joined;
static int join_error;

static void *engine_thread(void *unused)
{
    prctl(PR_SET_NAME, "mlx5-double");
    prctl(PR_SET_TIMERSLACK, MICROSECOND);
    int error = join_error = fabric_join();
    sem_post(&joined);
    if (!error)
        engine_serve();
    return unused;
}

/* Called with the lock held. */
int process_start(void)
{
    if (self)
        return 0;
    /* Peers stand in for this process's NIC; under Yama they need its consent. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    sem_init(&joined, 0, 0);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, engine_thread, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return decline(error, "cannot start the engine thread: %s", strerror(error));
    pthread_detach(thread);
    while (sem_wait(&joined) != 0)
        ;
    return join_error;
}
