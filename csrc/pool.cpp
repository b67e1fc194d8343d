#include "pool.h"

#include <stdlib.h>

#include <new>

#include "wait.h"

Scratch::~Scratch() { free(data_); }

char* Scratch::reserve(size_t bytes) {
    if (bytes <= size_) return data_;
    const size_t size = (bytes + bytes / 4 + 4095) / 4096 * 4096;
    char* grown = static_cast<char*>(aligned_alloc(4096, size));
    if (!grown) throw std::bad_alloc();
    free(data_);
    size_ = size;
    return data_ = grown;
}

Pool::Pool(int threads, bool may_spin) : lanes_(threads), may_spin_(may_spin) {
    try {
        for (int thread = 1; thread < threads; thread++)
            workers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    advance_and_wake(epoch_, sleepers_);
    for (auto& worker : workers_) worker.join();
}

void Pool::run(int64_t count, size_t scratch_bytes, Task task, const void* context) {
    if (count < 2 || workers_.empty()) {
        char* scratch = lanes_[0].scratch.reserve(scratch_bytes);
        for (int64_t index = 0; index < count; index++) task(context, index, scratch);
        return;
    }
    const int n = threads();
    for (int thread = 0; thread < n; thread++) {
        Lane& lane = lanes_[thread];
        lane.scratch.reserve(scratch_bytes);
        lane.next.store(count * thread / n, std::memory_order_relaxed);
        lane.end = count * (thread + 1) / n;
    }
    task_ = task;
    context_ = context;
    advance_and_wake(epoch_, sleepers_);
    work(0);
    add_word(epoch_, 1);
    for (int turn = 1; read_word(busy_); turn++) relax(may_spin_ ? turn : 0);
}

void Pool::work(int thread) {
    char* scratch = lanes_[thread].scratch.data();
    for (int offset = 0; offset < threads(); offset++) {
        Lane& lane = lanes_[(thread + offset) % threads()];
        while (lane.next.load(std::memory_order_relaxed) < lane.end) {
            const int64_t index = lane.next.fetch_add(1, std::memory_order_relaxed);
            if (index < lane.end) task_(context_, index, scratch);
        }
    }
}

void Pool::serve(int thread) {
    for (uint32_t seen = 0;;) {
        wait_for_change(epoch_, seen, sleepers_, may_spin_);
        seen = read_word(epoch_);
        if (stopping_) return;
        if (seen % 2 == 0) continue;
        add_word(busy_, 1);
        if (read_word(epoch_) == seen) work(thread);  // else the loop closed in between
        add_word(busy_, -1);
    }
}

void pool_run(Pool* pool, int64_t count, size_t scratch_bytes, Task task, const void* context) {
    pool->run(count, scratch_bytes, task, context);
}

int pool_threads(const Pool* pool) { return pool->threads(); }

char* pool_common(Pool* pool, size_t bytes) { return pool->common.reserve(bytes); }
