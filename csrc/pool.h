// A thread pool for many short loops. The caller works too, and never waits for a thread that
// has not joined in, so a sleeping or descheduled thread costs little.
#pragma once
#include <atomic>
#include <thread>
#include <vector>

#include "runtime.h"

class Scratch {
public:
    Scratch() = default;
    Scratch(const Scratch&) = delete;
    ~Scratch();
    char* reserve(size_t bytes);  // contents are lost when it grows
    char* data() const { return data_; }

private:
    char* data_ = nullptr;
    size_t size_ = 0;
};

struct Pool {
    Pool(int threads, bool may_spin);
    ~Pool();
    void run(int64_t count, size_t scratch_bytes, Task task, const void* context);
    int threads() const { return int(lanes_.size()); }

    Scratch common;

private:
    struct Lane {
        alignas(64) std::atomic<int64_t> next{0};  // others take from here once they run dry
        int64_t end = 0;
        alignas(64) Scratch scratch;
    };

    void serve(int thread);
    void work(int thread);
    void stop();

    std::vector<Lane> lanes_;
    std::vector<std::thread> workers_;
    const bool may_spin_;
    std::atomic<bool> stopping_{false};
    alignas(64) uint32_t epoch_ = 0;  // odd while a loop is open
    uint32_t sleepers_ = 0;
    Task task_ = nullptr;
    const void* context_ = nullptr;
    alignas(64) uint32_t busy_ = 0;
};
