// Waiting for a word to change: briefly awake, then asleep in the kernel.
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

inline uint32_t read_word(const uint32_t& word) { return __atomic_load_n(&word, __ATOMIC_SEQ_CST); }
inline uint32_t add_word(uint32_t& word, int by) {
    return __atomic_add_fetch(&word, by, __ATOMIC_SEQ_CST);
}

// One turn of a waiting loop, which offers the core to other threads now and then.
inline void relax(int turn) {
    if (turn % 256 == 0) return void(sched_yield());
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
}

// With more threads than cores, sleeping at once is best: it is twice as fast as yielding.
inline void wait_for_change(uint32_t& word, uint32_t seen, uint32_t& sleepers, bool may_spin) {
    // Long enough to bridge Python's work between two steps; waking a sleeper costs about 50 us.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    for (int turn = 1; may_spin; turn++) {
        if (read_word(word) != seen) return;
        relax(turn);
        if (turn % 64 == 0) may_spin = std::chrono::steady_clock::now() < deadline;
    }
    add_word(sleepers, 1);
    while (read_word(word) == seen) syscall(SYS_futex, &word, FUTEX_WAIT, seen, 0, 0, 0);
    add_word(sleepers, -1);
}

inline void advance_and_wake(uint32_t& word, const uint32_t& sleepers) {
    add_word(word, 1);
    if (read_word(sleepers)) syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, 0, 0, 0);
}
