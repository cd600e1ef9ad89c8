"""Handing out the parts that a folder lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack

from onnxseq.datasets.crew import Crew, Lane, finished
from onnxseq.datasets.folder.layout import Folder, Receipt
from onnxseq.datasets.folder.plan import Key, Plan, Schedule
from onnxseq.datasets.tally import Tally
from onnxseq.datasets.worker import Order
from onnxseq.datasets.write.parquet import common_schema
from onnxseq.errors import Error


def write_folder(
    folder: Folder, plan: Plan, hire: Callable[[], AbstractContextManager[Crew]], tally: Tally
) -> None:
    with folder.claimed() as restarted, ExitStack() as stack:
        schedule = Schedule(len(plan.stretches))
        schemas: dict[Key, bytes] = {}
        distinct: dict[bytes, bytes] = {}

        def accept(receipt: Receipt) -> None:
            tally.add(receipt.part, receipt.key)
            schedule.finish(receipt.key, receipt.is_last)
            if schema := receipt.part.content:
                schemas[receipt.key] = distinct.setdefault(schema, schema)

        earlier = folder.receipts()
        tally.start(sum(receipt.part.rows for receipt in earlier), restarted)
        for receipt in earlier:
            accept(receipt)
        crew = None if schedule.is_finished else stack.enter_context(hire())
        for receipt in _new_receipts(crew, plan, schedule) if crew else ():
            accept(receipt)
        if schemas:  # Readers take the first file's schema for that of all.
            common, others = common_schema(schemas[key] for key in sorted(schemas))
            if keys := [key for key, schema in schemas.items() if schema in others]:
                crew = crew or stack.enter_context(hire())
                for _ in crew.map(lambda key: Lane(crew).widen(key, common), keys):
                    pass
        stack.close()
        folder.finish()


def _new_receipts(crew: Crew, plan: Plan, schedule: Schedule) -> Iterator[Receipt]:
    running: dict[Future[Receipt | None], tuple[Lane, Key]] = {}

    def hand_out(lane: Lane, previous: Key | None) -> None:
        if key := schedule.take(previous):
            order = Order(key, plan.stretches[key.stretch], plan.chunks_in_part)
            running[crew.submit(lane.write_part, order)] = lane, key

    for _ in range(crew.size):
        hand_out(Lane(crew), None)
    while not schedule.is_finished:
        if not running:
            raise Error("an input changed while the job ran: run it again")
        for future in sorted(finished(running), key=lambda f: running[f][1]):
            lane, key = running.pop(future)
            if receipt := future.result():
                yield receipt
            else:
                schedule.overshot(key)
            hand_out(lane, key)
