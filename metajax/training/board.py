"""A log for TensorBoard. It is written at once: a writer's thread would die unnoticed on a full disk."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.folder, self._first_step = folder, first_step
        self._writer: Any = None

    def add(self, step: int, figures: dict[str, float]) -> None:
        # The import takes up to two seconds, which the first step need not wait for.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.summary import scalar

        if self._writer is None:
            self.folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(self.folder.resolve() / "events"), f".{self._first_step}")
            # TensorBoard then drops what an earlier sitting logged after its last checkpoint.
            start = SessionLog(status=SessionLog.START)
            self._writer.write_event(Event(wall_time=time.time(), step=self._first_step, session_log=start))
        for name, value in figures.items():
            self._writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):  # `add` has already reported it
                self._writer.close()
