#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// A waiting thread spins across the gap between two ops, offers its core across that between two steps, then sleeps.
enum { SPIN_NS = 20000, YIELD_NS = 500000 };

struct scratch {
    void *memory;
    int64_t num_bytes;
};

struct worker {
    // The tasks of its share that nobody has taken: the first in the low half, the end in the high half.
    _Alignas(CACHE_LINE) _Atomic uint64_t share;
    _Alignas(CACHE_LINE) struct scratch scratch;
    struct pool *pool;
    pthread_t thread;
};

// A counter that threads wait on.
struct event {
    _Alignas(CACHE_LINE) _Atomic uint64_t count;
    atomic_int num_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
};

struct pool {
    struct event loops_posted, tasks_finished;
    task_function *function;
    const void *job;
    atomic_bool stopping;
    int num_threads;
    _Alignas(CACHE_LINE) pthread_mutex_t caller;
    int num_started;
    struct scratch shared;
    struct worker workers[];  // the first is the caller
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void event_init(struct event *event) {
    pthread_mutex_init(&event->mutex, NULL);
    pthread_cond_init(&event->changed, NULL);
}

static void event_destroy(struct event *event) {
    pthread_mutex_destroy(&event->mutex);
    pthread_cond_destroy(&event->changed);
}

static void event_add(struct event *event, uint64_t amount) {
    event->count += amount;
    if (event->num_sleepers == 0) return;
    // Once the mutex has been ours, a thread that saw the old count is inside its wait.
    pthread_mutex_lock(&event->mutex);
    pthread_mutex_unlock(&event->mutex);
    pthread_cond_broadcast(&event->changed);
}

static void event_await(struct event *event, uint64_t count, int64_t sleep_after_ns) {
    if (event->count >= count) return;
    for (int64_t start = now_ns(), waited = 0; waited < sleep_after_ns; waited = now_ns() - start) {
        if (waited > SPIN_NS) sched_yield();
        for (int spin = 0; spin < 16; spin++) {
            if (event->count >= count) return;
            relax();
        }
    }
    pthread_mutex_lock(&event->mutex);
    event->num_sleepers++;
    while (event->count < count) pthread_cond_wait(&event->changed, &event->mutex);
    event->num_sleepers--;
    pthread_mutex_unlock(&event->mutex);
}

// The owner takes from the front and others from the back, which leaves the owner's stream unbroken. -1 if empty.
static int64_t take_task(struct worker *from, bool owner) {
    uint64_t share = from->share;
    for (;;) {
        uint32_t first = (uint32_t)share, end = (uint32_t)(share >> 32);
        if (first == end) return -1;
        uint64_t rest = owner ? share + 1 : share - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&from->share, &share, rest)) return owner ? first : end - 1;
    }
}

// A loop ends when its tasks have run, whoever ran them, so a thread that is asleep or has no core delays nobody.
static void work(struct pool *pool, struct worker *self) {
    uint64_t num_finished = 0;
    for (int i = 0; i < pool->num_threads; i++) {
        struct worker *from = &pool->workers[(self - pool->workers + i) % pool->num_threads];
        // The job is read only while holding one of its tasks, when it cannot be replaced.
        for (int64_t task; (task = take_task(from, from == self)) >= 0; num_finished++)
            pool->function(pool->job, task, self->scratch.memory);
    }
    if (num_finished) event_add(&pool->tasks_finished, num_finished);
}

static void *serve(void *argument) {
    struct worker *self = argument;
    struct pool *pool = self->pool;
    for (;;) {
        uint64_t seen = pool->loops_posted.count;
        if (pool->stopping) return NULL;
        work(pool, self);
        event_await(&pool->loops_posted, seen + 1, YIELD_NS);
    }
}

void pool_run(struct pool *pool, task_function *function, const void *job, int64_t num_tasks) {
    if (!pool || num_tasks <= 1 || pool->num_threads == 1) {
        void *scratch = pool ? pool->workers[0].scratch.memory : NULL;
        for (int64_t task = 0; task < num_tasks; task++) function(job, task, scratch);
        return;
    }
    uint64_t all_finished = pool->tasks_finished.count + num_tasks;
    pool->function = function;
    pool->job = job;
    for (int i = 0; i < pool->num_threads; i++) {
        uint64_t first = num_tasks * i / pool->num_threads, end = num_tasks * (i + 1) / pool->num_threads;
        atomic_store_explicit(&pool->workers[i].share, end << 32 | first, memory_order_release);
    }
    event_add(&pool->loops_posted, 1);
    work(pool, &pool->workers[0]);
    // A late task is most likely on a thread that lost its core. Sleeping soon lets it have this one.
    event_await(&pool->tasks_finished, all_finished, 5 * SPIN_NS);
}

static bool reserve(struct scratch *scratch, int64_t num_bytes) {
    if (scratch->memory && scratch->num_bytes >= num_bytes) return true;
    free(scratch->memory);
    scratch->num_bytes = (num_bytes / CACHE_LINE + 1) * CACHE_LINE;
    scratch->memory = aligned_alloc(CACHE_LINE, scratch->num_bytes);
    // Lanes that are computed and then dropped read what was here before, and a stray subnormal is slow on some CPUs.
    if (scratch->memory) memset(scratch->memory, 0, scratch->num_bytes);
    return scratch->memory != NULL;
}

void *pool_shared_scratch(struct pool *pool, int64_t num_bytes) {
    return reserve(&pool->shared, num_bytes) ? pool->shared.memory : NULL;
}

bool pool_reserve_worker_scratch(struct pool *pool, int64_t num_bytes) {
    for (int i = 0; i < pool->num_threads; i++)
        if (!reserve(&pool->workers[i].scratch, num_bytes)) return false;
    return true;
}

static bool start_threads(struct pool *pool) {
    // A new thread inherits this mask, which leaves signals to the threads that Python knows.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (; pool->num_started < pool->num_threads; pool->num_started++) {
        struct worker *worker = &pool->workers[pool->num_started];
        if (pthread_create(&worker->thread, NULL, serve, worker) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool->num_started == pool->num_threads;
}

enum status pool_enter(struct pool *pool) {
    pthread_mutex_lock(&pool->caller);
    if (pool->num_started == pool->num_threads || start_threads(pool)) return DONE;
    pool_leave(pool);
    return NO_THREADS;
}

void pool_leave(struct pool *pool) { pthread_mutex_unlock(&pool->caller); }

int pool_threads(const struct pool *pool) { return pool->num_threads; }

struct pool *pool_new(int num_threads) {
    size_t num_bytes = sizeof(struct pool) + num_threads * sizeof(struct worker);
    struct pool *pool = aligned_alloc(CACHE_LINE, num_bytes);
    if (!pool) return NULL;
    memset(pool, 0, num_bytes);
    event_init(&pool->loops_posted);
    event_init(&pool->tasks_finished);
    pthread_mutex_init(&pool->caller, NULL);
    pool->num_threads = num_threads;
    pool->num_started = 1;
    for (int i = 0; i < num_threads; i++) pool->workers[i].pool = pool;
    return pool;
}

void pool_free(struct pool *pool) {
    pool->stopping = true;
    event_add(&pool->loops_posted, 1);
    for (int i = 1; i < pool->num_started; i++) pthread_join(pool->workers[i].thread, NULL);
    for (int i = 0; i < pool->num_threads; i++) free(pool->workers[i].scratch.memory);
    free(pool->shared.memory);
    event_destroy(&pool->loops_posted);
    event_destroy(&pool->tasks_finished);
    pthread_mutex_destroy(&pool->caller);
    free(pool);
}
