"""Another system that lives on the manual timer, so that tests of its speed are exact."""

from collections import Counter, deque

from replay.outputs.commits import Commits
from replay.outputs.members import GroupCommits
from replay.outputs.sending import Sender

SECOND = 10**9


class Consumer:
    """Works off rows in order. It outlives senders, as a Kafka group does."""

    def __init__(self, timer, row_ns, *, delay_ns=0, commit_every_ns=None):
        self.timer, self.delay_ns, self.commit_every_ns = timer, delay_ns, commit_every_ns
        self.row_ns = row_ns if callable(row_ns) else lambda rows_so_far: row_ns
        self.free_at = self.rows = self.longest_backlog_ns = 0
        self.backlogs_met = []

    def attach(self, table, timeout_ns=30 * SECOND):
        return table._sent("send_to(fake)", FakeSender(self, timeout_ns), lambda frame: (frame, 0))


class FakeSender(Sender):
    def __init__(self, consumer, timeout_ns):
        super().__init__("fake", consumer.timer.monotonic_ns, timeout_ns)
        self.consumer, self.real_ns, self.work = consumer, self.now, deque()
        self.commits = Commits() if consumer.commit_every_ns else None
        self.committed_at = None

    def _connect(self, check):
        self.consumer.backlogs_met.append(max(self.consumer.free_at - self.now(), 0))

    def _transmit(self, parcel):
        consumer = self.consumer
        began, row_ns = max(consumer.free_at, self.now()), consumer.row_ns(consumer.rows)
        consumer.free_at, consumer.rows = began + round(parcel.rows * row_ns), consumer.rows + parcel.rows
        consumer.longest_backlog_ns = max(consumer.longest_backlog_ns, consumer.free_at - self.now())
        self.work.append((parcel, began + consumer.delay_ns, consumer.free_at + consumer.delay_ns))

    def _poll(self):
        every = self.consumer.commit_every_ns
        at = self.now() // every * every if every else self.now()
        done, finished, oldest = self.confirmed, [], self.work[0][0] if self.work else None
        while self.work and self.work[0][2] <= at:
            finished.append(self.work.popleft())
            done = finished[-1][0].rows_before + finished[-1][0].rows
        if self.work and self.work[0][1] < at:
            parcel, began, ends = self.work[0]
            done = parcel.rows_before + parcel.rows * (at - began) // (ends - began)
        if every and done > self.confirmed:
            self.commits.observe(at, done, oldest, self.work[0][0] if self.work else None, self.committed_at)
            self.committed_at = at
        self.confirmed = done
        for parcel, _, ends in finished:
            parcel.done_at = self.commits.done_at(parcel, at) if every else ends

    def wait(self, nanos):
        is_exact = self.work and not self.consumer.commit_every_ns
        self.consumer.timer.advance(max(min(nanos, self.work[0][2] - self.now()), 0) if is_exact else nanos)

    def _why_silent(self):
        return "It is a fake."


class Group:
    """Consumers with a partition each. Each commits every 5 s, a second and a half after the one before."""

    def __init__(self, timer, *row_ns):
        self.timer, self.row_ns, self.free_at = timer, row_ns, [0] * len(row_ns)

    def attach(self, table):
        return table._sent("send_to(fake)", FakeGroupSender(self), lambda frame: (frame, 0))


class FakeGroupSender(Sender):
    def __init__(self, group):
        super().__init__("fake", group.timer.monotonic_ns, 30 * SECOND)
        self.group, self.real_ns, self.commits = group, self.now, GroupCommits()
        self.work = [deque() for _ in group.row_ns]

    def _connect(self, check):
        self.commits.assign([frozenset([each]) for each in range(len(self.work))])

    def _transmit(self, parcel):
        group = self.group
        partitions = [row % len(self.work) for row in range(parcel.rows_before, self.sent)]
        for each in partitions:
            group.free_at[each] = max(group.free_at[each], self.now()) + group.row_ns[each]
            self.work[each].append((group.free_at[each], parcel))
        self.commits.placed(parcel, Counter(partitions))

    def _poll(self):
        for partition, work in enumerate(self.work):
            at, passed = self.now() - (self.now() - partition * 3 * SECOND // 2) % (5 * SECOND), Counter()
            while work and work[0][0] <= at:
                passed[work.popleft()[1]] += 1
            self.confirmed += passed.total()
            self.commits.passed(at, [(parcel, {partition: rows}) for parcel, rows in passed.items()], {partition})

    def wait(self, nanos):
        self.group.timer.advance(nanos)
