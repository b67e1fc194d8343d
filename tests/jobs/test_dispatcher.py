import random

from gpt3dist.jobs.dispatcher import Dispatcher
from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Answer


class Shuffler:
    """Answers some of its rows, in any order, each time that it is poked."""

    def __init__(self, deliver, choose):
        self.deliver, self.choose, self.rows, self.most = deliver, choose, [], 0

    def send(self, rows):
        self.rows += rows
        self.most = max(self.most, len(self.rows))

    def poke(self):
        self.choose.shuffle(self.rows)
        count = self.choose.randint(0, len(self.rows))
        done, self.rows = self.rows[:count], self.rows[count:]
        if done:
            self.deliver([Answer(row.number, row.text.encode(), False, 0) for row in done])


def test_every_row_comes_back_once_and_in_order():
    for seed in range(20):
        choose, dispatcher, lines = random.Random(seed), Dispatcher(), []
        for index in range(choose.randint(1, 4)):
            dispatcher.replicas[index] = Shuffler(dispatcher.inbox(index), choose)
        numbers = range(choose.randint(0, 50), 300)
        for run in dispatcher.answers(
            (Row(i, i + 1, str(i)) for i in numbers), batch=4, patience=0
        ):
            lines += [int(answer.line) for answer in run]
            choose.choice(dispatcher.replicas).poke()
        assert lines == list(numbers)
        assert {replica.most for replica in dispatcher.replicas.values()} == {8}
