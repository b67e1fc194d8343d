"""Choosing tokens from a step's logits, which never leave the back end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# One record a draw or beam; several may name the same row. Mirrored by `Rule` in csrc/api.h.
RULE = np.dtype(
    [
        ("key", np.uint64),  # seeds the noise of a draw
        ("row", np.int32),  # index among the plan's outputs
        ("temperature", np.float32),  # 0 is greedy
        ("top_k", np.int32),  # 0 is off
        ("top_p", np.float32),  # 1 is off
        ("min_p", np.float32),  # 0 is off
        ("score", np.float32),  # a beam's sum so far
        ("penalty", np.float32),  # repetition penalty on the `seen` ids
        ("mask", np.int32),  # row of `Rules.masks`, or -1
        ("seen", np.int32, 2),  # these three are [start, end) in `Rules.ids`; ids may repeat
        ("banned", np.int32, 2),
        ("allowed", np.int32, 2),  # an empty range allows every id
    ]
)
NEUTRAL_RULE = np.array((0, 0, 0, 0, 1, 0, 0, 1, -1, (0, 0), (0, 0), (0, 0)), RULE)

# Given in place of a token.
NOT_FINITE = -1  # the row holds a NaN or an infinity
NONE_LEFT = -2  # the rules exclude every (further) token


class Rules(NamedTuple):
    records: NDArray[np.void]  # [n] RULE
    ids: NDArray[np.int32] = np.zeros(0, np.int32)
    masks: NDArray[np.int32] = np.zeros((0, 0), np.int32)  # [m, ceil(vocab / 32)], set = allowed


class Candidates(NamedTuple):
    """Each group's best (rule, token) pairs, best first; groups follow one another."""

    rules: NDArray[np.int32]  # index within the group
    tokens: NDArray[np.int32]
    scores: NDArray[np.float32]  # the rule's score + the edited log-probability; -inf if no token
    logprobs: NDArray[np.float32]  # unedited


class Heirs(NamedTuple):
    """A group's first `slots` candidates that do not end. Each is relayed as its token and then its
    rule's row of `pages`. Where there are too few, the rest are any valid tokens and pages."""

    group: int
    slots: int
    end_ids: NDArray[np.int32]
    pages: NDArray[np.int32]  # [the group's rules, any]

    @property
    def words(self) -> int:
        return self.slots * (1 + self.pages.shape[1])


Drawn = tuple[NDArray[np.int32], NDArray[np.float32]]


class Logits(Protocol):
    """[outputs, vocabulary] in fp32, valid until the next step runs. Ties go to the lowest index.

    The edits (penalty, banned, allowed, mask) never change the stored logits. Log-probabilities
    that are returned are those of the unedited distribution.
    """

    def sample(self, rules: Rules) -> Drawn:
        """A token and its log-probability for each rule.

        Edits, temperature, top-k, top-p and min-p apply in that order. The token is the kept id
        with the largest probability / noise(key, id), where the noise is exponential, so two
        similar distributions under one key tend to give the same token.

        After a draft plan, a token comes with its margin instead: by how many logits it won.
        """

    def best(self, rules: Rules, sizes: NDArray[np.int32], counts: NDArray[np.int32]) -> Candidates:
        """The best `counts[g]` candidates of each group of `sizes[g]` adjacent rules.

        Edits apply to log-probabilities, as in transformers' beam search; sampling fields are
        unused. One row that is not finite makes all of its group's tokens NOT_FINITE.
        """

    def logprobs(self, rows: NDArray[np.int32], tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        """The log-probability of each token in its row; NaN if the row is not finite."""


class QueuedLogits(Logits, Protocol):
    """On a device that works through a queue while the host goes on.

    A call's result waits for that call, but not for the steps that are queued later. The words that
    the calls relay are numbered in order, for the next plan to refer to.
    """

    def queue_sample(self, rules: Rules) -> Callable[[], Drawn]:
        """Start `sample`, and relay each token."""

    def queue_best(
        self,
        rules: Rules,
        sizes: NDArray[np.int32],
        counts: NDArray[np.int32],
        heirs: Sequence[Heirs] = (),
    ) -> Callable[[], Candidates]:
        """Start `best`, and relay the heirs."""
