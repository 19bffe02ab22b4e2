"""A group of consumers, each with its own partitions, backlog and moments of commit.

Taken for one queue, a fast member's commits would hide a slow member's backlog. So each is a queue of its own, and the
group is as fast as the member that needs longest for its share of the rows.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from replay.outputs.commits import Commits
from replay.outputs.sending import Parcel


class _Share(NamedTuple):
    """One member's rows of a parcel."""

    parcel: Parcel
    left: Counter[int]
    """By partition, the rows that are not committed."""


class _Member:
    def __init__(self) -> None:
        self.commits = Commits()
        self.rows = self.group_rows = 0
        """Sent to it, and to the whole group, since it has had its partitions."""
        self.begin()

    def begin(self) -> None:
        self.commits.begin()
        self.shares: deque[_Share] = deque()
        self._sent = self._done = 0
        self._committed_at: dict[int, int] = {}

    @property
    def group_row_ns(self) -> float:
        """Its time for each row that the group is sent."""
        return self.commits.row_ns * self.rows / self.group_rows

    def add(self, whole: Parcel, rows: Counter[int]) -> _Share:
        self.shares.append(share := _Share(Parcel(None, rows.total(), 0, self._sent, whole.sent_at), rows))
        self.commits.sent(share.parcel)
        self._sent, self.rows = self._sent + share.parcel.rows, self.rows + share.parcel.rows
        return share

    def observe(self, at: int, touched: list[_Share], rows: int, moved: Collection[int]) -> None:
        """Its commit has passed so many more rows, of these shares."""
        # Partitions that did not move may be another consumer's, after a rebalance or if the group has no members.
        standing = next((each.parcel for each in self.shares if any(each.left[one] for one in moved)), None)
        since = max((self._committed_at[each] for each in moved if each in self._committed_at), default=None)
        self._committed_at |= dict.fromkeys(moved, at)
        self._done += rows
        self.commits.observe(at, self._done, touched[0].parcel, standing, since)
        for share in touched:
            if not share.left.total():
                share.parcel.done_at = self.commits.done_at(share.parcel, at)
        while self.shares and self.shares[0].parcel.done_at is not None:
            self.shares.popleft()


class GroupCommits(Commits):
    def __init__(self) -> None:
        self._members = {frozenset[int](): _Member()}
        """By their partitions. The one with none stands for whoever reads the partitions that no member has."""
        super().__init__()

    def begin(self) -> None:
        super().begin()
        self._shares: dict[Parcel, dict[_Member, _Share]] = {}
        for member in self._members.values():
            member.begin()

    def assign(self, assignments: Collection[frozenset[int]]) -> None:
        """Take in each member's partitions. A member whose partitions have changed is measured afresh."""
        if any(assignments) and set(assignments) | {frozenset()} != self._members.keys():
            kept = {each: self._members.get(each) or _Member() for each in assignments}
            self._members = kept | {frozenset(): _Member()}

    def sent(self, parcel: Parcel) -> None:
        """Its partitions are known only once it is `placed`."""

    def placed(self, parcel: Parcel, rows: Mapping[int, int]) -> None:
        """Take in a parcel's rows by partition, in the order sent."""
        owners = {partition: member for partitions, member in self._members.items() for partition in partitions}
        by_member: dict[_Member, Counter[int]] = {}
        for partition, count in rows.items():
            by_member.setdefault(owners.get(partition) or self._members[frozenset()], Counter())[partition] = count
        self._shares[parcel] = {member: member.add(parcel, counts) for member, counts in by_member.items()}
        for member in self._members.values():
            member.group_rows += parcel.rows

    def passed(self, at: int, parcels: Sequence[tuple[Parcel, Mapping[int, int]]], moved: Collection[int]) -> None:
        """Take in commits: the rows that they newly pass of each parcel, by partition, and the partitions that moved.

        A parcel that they complete gets its `done_at`.
        """
        touched: dict[_Member, list[_Share]] = {}
        rows: Counter[_Member] = Counter()
        partitions: dict[_Member, set[int]] = {}
        for parcel, counts in parcels:
            for member, share in self._shares[parcel].items():
                if own := {each: counts[each] for each in share.left if counts.get(each)}:
                    share.left.subtract(own)
                    rows[member] += sum(own.values())
                    touched.setdefault(member, []).append(share)
                    partitions.setdefault(member, set()).update(own, share.left.keys() & moved)
        for member, shares in touched.items():
            # A trial begins just after one member's commit, so another's waits may never show the cadence.
            member.commits.cadence_ns = self.cadence_ns
            member.observe(at, shares, rows[member], partitions[member])
            self.cadence_ns = member.commits.cadence_ns
        for parcel, _ in parcels:
            times = [share.parcel.done_at for share in self._shares[parcel].values()]
            if None not in times:
                parcel.done_at = max(each or 0 for each in times)
                del self._shares[parcel]
        if touched and (seen := self._seen()):
            slowest = max(seen, key=lambda each: each.group_row_ns)
            self.row_ns, self.is_measured = slowest.group_row_ns, slowest.commits.is_measured
            self.count = max(self.count, *(each.commits.count for each in seen))
            self.last_rows = sum(each.commits.last_rows for each in seen)

    def _seen(self) -> list[_Member]:
        return [each for each in self._members.values() if each.commits.row_ns < math.inf]

    @property
    def interval_ns(self) -> int:
        return max((each.commits.interval_ns for each in self._seen()), default=super().interval_ns)

    def unfinished_at(self, parcel: Parcel, now: int) -> int:
        times = (
            share.parcel.done_at or member.commits.unfinished_at(share.parcel, now)
            for member, share in self._shares.get(parcel, {}).items()
        )
        return max(times, default=super().unfinished_at(parcel, now))
