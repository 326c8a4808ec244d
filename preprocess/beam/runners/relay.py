"""The command's side of a remote job: it posts the job, and passes on what the workers leave in the mailbox."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import Failure, InputError, Outage
from pipeline.io.paths import files_under, is_remote, place, remove, remove_files
from pipeline.io.storage import write_text
from pipeline.run import events
from pipeline.run.files import scratch_entries
from preprocess.beam.runners.installation import versions
from preprocess.beam.runners.task_store import SILENT_SECONDS, Mailbox
from preprocess.job import Job, Stage


@contextmanager
def posted(job: Job, stages: Sequence[Stage]) -> Iterator[Mailbox]:
    """Posts the job for remote workers, and relays their progress while the block runs the graph.

    If that fails, a task's own message takes the place of the runner's.
    """
    one_of_each = {group.source: group for group in job.groups}
    samples = {source: group.pieces[0].file.path for source, group in one_of_each.items()}
    folder = job.task_folder
    mailbox = Mailbox(str(folder), tuple(versions().items()), tuple(map(str, samples.values())), os.urandom(32))
    for earlier in scratch_entries(job.run.scratch):
        if earlier.name.startswith("job-"):  # The workers of a killed command then stop at once.
            remove(earlier)
    mailbox.post(job, stages)
    relay = _Relay(mailbox, job, stages)
    try:
        with relay.running():
            yield mailbox
        relay.catch_up()
    except Exception:
        relay.raise_failure()
        raise
    finally:
        remove(folder)  # Workers that are still busy take no further task.
    if unfinished := relay.stage:
        raise Failure(f"The runner ended during `{unfinished.title}`. Run the same command to continue.")


class _Relay:
    def __init__(self, mailbox: Mailbox, job: Job, stages: Sequence[Stage]) -> None:
        self._mailbox, self._logs, self._stages = mailbox, job.run.logs, stages
        self._number = 0
        self._size: int | None = None
        self._done: set[str] = set()
        self._said: set[str] = set()
        self._alive_at = 0.0

    @property
    def stage(self) -> Stage | None:
        return self._stages[self._number] if self._number < len(self._stages) else None

    @contextmanager
    def running(self) -> Iterator[None]:
        ended = threading.Event()
        shortest = 2.0 if is_remote(place(self._mailbox.folder)) else 0.2

        def run() -> None:
            pause = shortest
            while not ended.wait(pause):
                began = time.monotonic()
                try:
                    self._show_life()
                    self.catch_up()
                except Exception as error:  # The storage may answer the next time, and the work goes on meanwhile.
                    events.print_traceback(error)
                pause = min(max(shortest, 5 * (time.monotonic() - began)), 30)  # A long listing is made less often.

        self._show_life()
        thread = threading.Thread(target=run, name="relay", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def catch_up(self) -> None:
        while stage := self.stage:
            folder = self._mailbox.path(str(self._number))
            if self._size is None:
                try:
                    planned = json.loads((folder / "size").read_bytes())
                except FileNotFoundError:
                    return
                self._size = planned["tasks"]
                self._say(planned["notices"])
                if planned["tasks"]:
                    events.begin(stage.title, planned["tasks"])
            if self._size:
                self._read_news(stage, folder / "news")
            if len(self._done) != self._size:
                return
            self._number, self._size, self._done = self._number + 1, None, set()

    def _read_news(self, stage: Stage, folder: Path) -> None:
        news = {name: size for name, size in files_under(folder).items() if name.isdigit()}
        if done := news.keys() - self._done:
            for name in sorted(filter(news.get, done)):
                self._say(json.loads((folder / name).read_bytes()))
            self._done |= done
            events.advance(stage.title, len(done))
        if len(self._done) != self._size:  # The last go with the whole mailbox.
            remove_files(folder, list(news))

    def raise_failure(self) -> None:
        """That of a task which no retry has finished, if there is one."""
        record = None
        with suppress(Exception):  # The runner's own error is then the better one.
            self.catch_up()
            folder = self._mailbox.path(f"{self._number}/failed")
            failed = (name for name in sorted(files_under(folder)) if not name.startswith("."))
            name = next(name for name in failed if not self._mailbox.done(self._number, name).is_file())
            record = json.loads((folder / name).read_bytes())
        if record:
            print(record["traceback"], file=sys.stderr)
            where = "" if record["exit_status"] else f"\nThe traceback is in {self._logs}."
            kind = {kind.exit_status: kind for kind in (InputError, Outage)}.get(record["exit_status"], Failure)
            raise kind(record["message"] + where)

    def _show_life(self) -> None:
        if (now := time.time()) - self._alive_at > SILENT_SECONDS / 10:
            write_text(self._mailbox.path("alive"), str(now))
            self._alive_at = now

    def _say(self, notices: list[str]) -> None:
        """Once, however many workers have said it."""
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                events.notice(notice)
