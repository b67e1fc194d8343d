// A barrier for processes that share memory.
#include "runtime.h"
#include "wait.h"

bool barrier_wait(const Peers& peers) {
    Barrier& barrier = *peers.barrier;
    const uint32_t round = read_word(barrier.round);
    if (read_word(barrier.aborted)) return false;
    if (add_word(barrier.arrived, 1) == uint32_t(peers.size)) {
        add_word(barrier.arrived, -peers.size);
        advance_and_wake(barrier.round, barrier.sleepers);
    } else {
        wait_for_change(barrier.round, round, barrier.sleepers, peers.may_spin);
    }
    return !read_word(barrier.aborted);
}

#pragma GCC visibility push(default)

extern "C" Status g3_barrier(const Peers* peers) { return barrier_wait(*peers) ? OK : ABORTED; }

// Ends every wait, present and future. Any thread of any rank may call it.
extern "C" void g3_abort(const Peers* peers) {
    add_word(peers->barrier->aborted, 1);
    advance_and_wake(peers->barrier->round, peers->barrier->sleepers);
}

#pragma GCC visibility pop
