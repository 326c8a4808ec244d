"""Reading back the log that the real W&B client wrote."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def history_of(records):
    items = (record.history.item for record in records if record.HasField("history"))
    rows = ({item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items)
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]


def read_records(run):
    for path in sorted(run.glob("logs/wandb/offline-run-*/*.wandb")):
        yield from _read_file(path)


def _read_file(path):
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        if position + HEADER + length > len(data):  # The client was killed in mid-write.
            return
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):  # A whole record, or its last chunk.
            yield Record.FromString(pending)
            pending = b""
