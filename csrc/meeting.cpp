// A barrier for processes that share memory.
#include "runtime.h"
#include "wait.h"

bool meet(const Peers& peers) {
    Meeting& meeting = *peers.meeting;
    const uint32_t round = read_word(meeting.round);
    if (read_word(meeting.aborted)) return false;
    if (add_word(meeting.arrived, 1) == uint32_t(peers.size)) {
        add_word(meeting.arrived, -peers.size);
        advance_and_wake(meeting.round, meeting.sleepers);
    } else {
        wait_for_change(meeting.round, round, meeting.sleepers, peers.may_spin);
    }
    return !read_word(meeting.aborted);
}

#pragma GCC visibility push(default)

extern "C" Status g3_meet(const Peers* peers) { return meet(*peers) ? OK : ABORTED; }

// Ends every wait, present and future. Any thread of any rank may call it.
extern "C" void g3_abort(const Peers* peers) {
    add_word(peers->meeting->aborted, 1);
    advance_and_wake(peers->meeting->round, peers->meeting->sleepers);
}

#pragma GCC visibility pop
