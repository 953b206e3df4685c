// Threads that share the tasks of one loop, and the scratch memory that those tasks use.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "calls.h"

enum { CACHE_LINE = 64 };

struct pool;
typedef void task_function(const void *job, int64_t task, void *scratch);

struct pool *pool_new(int num_threads);  // counts the caller; NULL if there is no memory
void pool_free(struct pool *pool);
int pool_threads(const struct pool *pool);

// One caller at a time uses the functions below. The first to enter starts the threads; leave only after DONE.
enum status pool_enter(struct pool *pool);
void pool_leave(struct pool *pool);

// Scratch starts on a cache line and lasts for one op. With no memory these return NULL and false.
void *pool_shared_scratch(struct pool *pool, int64_t num_bytes);
bool pool_reserve_worker_scratch(struct pool *pool, int64_t num_bytes);

// Returns once every task has run. A thread takes consecutive tasks while it can, so its reads form one stream.
// With no pool they run on the calling thread, without scratch. That is how a task runs a loop of its own.
void pool_run(struct pool *pool, task_function *function, const void *job, int64_t num_tasks);
