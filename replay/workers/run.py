"""`replay.run_partitioned`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any, get_args

from replay.engine.operators.process.dispatch import Process
from replay.errors import QueryError, SettingError, StateError, short_repr
from replay.measure.profile import Detail
from replay.measure.summary import Summary
from replay.run.opened import Opened
from replay.run.settings import whole_number
from replay.simulation import QueryFunction
from replay.table import Table
from replay.workers.assignment import imbalance
from replay.workers.crew import Crew, ray_crew
from replay.workers.driver import PartitionedSimulation
from replay.workers.folders import Folders
from replay.workers.messages import Each
from replay.workers.packing import PackedQuery, dumps
from replay.workers.ranks import followed, maker_of
from replay.workers.results import finished_query, finished_table, gathered, holds_empty_frame, leaves, mapped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

StartCrew = Callable[[int], AbstractContextManager[Crew]]
_MOST_WORKERS = 4096


def run_partitioned(query: QueryFunction, by: str, workers: int, **options: Any) -> PartitionedRun:
    """Run a query on several processes, each with a share of the keys, under one clock.

    It uses the Ray cluster that this process is connected to, or else starts a Ray on this machine for the run.
    Your own functions run in the workers, and each sees only its share. A sink writes a folder, with a file from
    each worker. An operation that would mix keys is refused: do it on `run.result`.

    Args:
        query: A function that adds tables to the simulation that it is given, builds on them, and returns those that
            you want back: one, or several in a dict, list, tuple or dataclass. Every worker calls it, and so does
            this process.
        by: The key column. A table that does not have it goes whole to every worker.
        workers: How many processes to run.
        **options: Those of `AutoTuningSimulation`.

    Example:
        >>> def query(sim):
        ...     trades = sim.add_table(replay.sample_market(quotes=0, trades=1000)[1])
        ...     return trades.agg_by("N=count()", "Sym")
        >>> run = replay.run_partitioned(query, by="Sym", workers=2)
        >>> run.result.agg_by("N=sum(N)")["N"].item()
        1000
    """
    return run_on(ray_crew, query, by, workers, options)


def packed(
    query: QueryFunction, by: object, workers: object, options: Mapping[str, Any]
) -> tuple[PackedQuery, str, int]:
    """The query as it is before any call has changed what it refers to, and the checked `by` and `workers`."""
    if not callable(query):
        raise SettingError(
            f"Workers need a function query(sim) that builds the tables, but got {type(query).__name__}."
        )
    if by is None or workers is None:
        raise SettingError("by and workers go together, as in by='Sym', workers=4.")
    if not isinstance(by, str):
        raise SettingError(f"by must name one column, as in by='Sym', not {short_repr(by)}.")
    if (workers := whole_number(workers, "workers", 1)) > _MOST_WORKERS:
        raise SettingError(f"workers can be at most {_MOST_WORKERS:,}, not {workers:,}.")
    return PackedQuery.of((query, {**options, "logger": None})), by, workers


def run_on(
    start_crew: StartCrew, query: QueryFunction, by: str, workers: int, options: Mapping[str, Any]
) -> PartitionedRun:
    packed_query, by, workers = packed(query, by, workers, options)
    folders = Folders(workers, are_kept=True)
    try:
        sim = PartitionedSimulation(by, folders, Opened(), **options)
        returned = sim._build(query)
        sim.check()
        _require_gatherable(returned, has_snapshots=sim._query._has_been_read)
        with start_crew(workers) as crew:
            crew.load(packed_query)
            sim.hand_to(crew)
            if sim.run().state != "complete":
                raise StateError("The run was stopped, and one with workers cannot carry on. Give end= to run a part.")
            sim.call("publish")
            run = PartitionedRun(sim, returned)
        folders.publish()
        return run
    finally:
        folders.discard()


def _require_gatherable(returned: object, *, has_snapshots: bool) -> None:
    if has_snapshots and holds_empty_frame(returned):
        raise QueryError(
            "query(sim) returned a snapshot, which is empty since the run comes after. Return the table itself, and"
            " take the snapshot of run.result."
        )
    for leaf in leaves(returned):
        try:
            if not isinstance(leaf, Table):
                dumps(leaf)
        except Exception as error:
            raise QueryError(
                f"query(sim) returned a {type(leaf).__name__}, which cannot be brought back from the workers: {error}."
                " Return tables alone, or in a dict, list, tuple or dataclass."
            ) from error


class PartitionedRun:
    """A finished run of `run_partitioned`.

    Attributes:
        result: What the query returned. Each table has the rows of all workers, in the order of one process, and
            can be read, written and built on. Any other value that the run changed is a list with each worker's.
        shares: How many rows each worker got, apart from those of whole tables.
        imbalance: The largest share over an even one. Workers can be at most `workers / imbalance` times as fast.
        simulation: The driver's, for its `capacity` and `report`. Its own tables are empty.

    Example:
        >>> trades = replay.sample_market(quotes=0, trades=1000)[1]
        >>> run = replay.run_partitioned(lambda sim: sim.add_table(trades), by="Sym", workers=2)
        >>> len(run.result), sum(run.shares)
        (1000, 1000)
    """

    def __init__(self, sim: PartitionedSimulation, returned: object) -> None:
        self.simulation, self.shares, self.imbalance = sim, sim.shares.tolist(), imbalance(sim.shares)
        tables = [leaf._node for leaf in leaves(returned) if isinstance(leaf, Table)]
        nodes = followed(tables, sim.nodes, sim.splits)
        for node in nodes:
            if (maker := maker_of(node)) is not None:
                position = sim.nodes.index(node)
                places = maker.placed(node, sim.call("causes", position))
                sim.call("take_places", position, Each(places))
        self._finished = finished_query(sim._query)
        numbers = count()
        self.result = mapped(returned, lambda leaf: self._gathered(leaf, next(numbers)))
        unsure = {sim.nodes[position] for positions in sim.call("unsure") for position in positions}
        unsure |= {
            node for node in nodes if isinstance(node, Process) and not all(map(sim.splits.is_split, node.inputs))
        }
        self._unsure = [node.label for node in nodes if node in unsure]
        self._profiles = {detail: sim.call("profile", detail) for detail in get_args(Detail)}
        sim.detach_workers()

    def _gathered(self, leaf: object, number: int) -> object:
        sim = self.simulation
        if not isinstance(leaf, Table):
            values = sim.call("value", number)
            return [value for value, _ in values] if any(is_changed for _, is_changed in values) else leaf
        node = leaf._node
        if node.follows_statistics:
            return leaf
        is_wanted = Each([worker == 0 or sim.splits.is_split(node) for worker in range(len(self.shares))])
        shares = [share for share in sim.call("rows", number, is_wanted) if share is not None]
        rows = gathered(node, shares, sim.settings.keep_rows)
        return finished_table(self._finished, node, rows, sum(share.rows_seen for share in shares))

    @property
    def statistics(self) -> "pd.DataFrame":
        """One row per cycle, as from one process. A cycle takes as long as its slowest worker.

        Example:
            >>> trades = replay.sample_market(quotes=0, trades=1000)[1]
            >>> run = replay.run_partitioned(lambda sim: sim.add_table(trades), by="Sym", workers=2)
            >>> int(run.statistics["CycleRows"].sum())
            1000
        """
        return self.simulation.statistics

    def summary(self) -> Summary:
        """That of one process, with a note on how even the shares were.

        Example:
            >>> trades = replay.sample_market(quotes=0, trades=1000)[1]
            >>> run = replay.run_partitioned(lambda sim: sim.add_table(trades), by="Sym", workers=2)
            >>> run.summary().rows
            1000
        """
        summary = self.simulation.summary()
        notes = [f"The rows from {label} may not be in the order of one process." for label in self._unsure]
        return replace(summary, notes=(*summary.notes, *notes))

    def profile(self, detail: Detail = "total") -> "pd.DataFrame":
        """Where the time went, as `sim.profile` has it, for one `Worker` after another.

        Args:
            detail: "total" for the whole run, "time" for each stretch of it, or "slowest" for each of the slowest
                cycles.

        Example:
            >>> trades = replay.sample_market(quotes=0, trades=1000)[1]
            >>> run = replay.run_partitioned(lambda sim: sim.add_table(trades), by="Sym", workers=2)
            >>> run.profile()["Worker"].tolist()
            [0, 1]
        """
        import pandas as pd

        self.simulation.profile(detail)  # for its refusal of any other
        return (
            pd.concat(dict(enumerate(self._profiles[detail])), names=["Worker"]).reset_index(0).reset_index(drop=True)
        )

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """Cycle time, step size, rows per second, the ratio, progress and ETA.

        Args:
            figure: A matplotlib figure to draw in; by default a new one.

        Example:
            >>> trades = replay.sample_market(quotes=0, trades=1000)[1]
            >>> run = replay.run_partitioned(lambda sim: sim.add_table(trades), by="Sym", workers=2)
            >>> len(run.plot().axes)
            6
        """
        return self.simulation.plot(figure)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
