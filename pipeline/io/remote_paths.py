"""universal-pathlib's paths, made strict and patient. It is imported only where a URL is used."""

import io
import os
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from fsspec.callbacks import Callback
from fsspec.spec import AbstractBufferedFile
from upath.implementations.cloud import GCSPath, S3Path
from upath.registry import register_implementation

from pipeline.io.transfers import count_moved, retried

_READ_AHEAD = 2**24
# s3fs holds up to twenty parts of an upload in memory, which at its own size is a gigabyte. S3 limits their number.
_UPLOAD_PART, _MOST_PARTS = 2**24, 10_000


class _Store:
    """An fsspec file system, every call of which is `retried`. Each call that we make can safely be repeated."""

    def __init__(self, system: Any) -> None:
        self._system = system

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._system, name)
        return partial(retried, found) if callable(found) else found

    def cat_file(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        content = retried(self._system.cat_file, name, start=start, end=end)
        count_moved(len(content))
        return content

    def pages(self, prefix: str) -> Iterator[dict[str, int]]:
        """Yields the sizes of the objects whose names begin so, a request at a time. `find` would hold them all."""
        bucket, _, start = prefix.partition("/")
        fetch, token = (_s3_page if "s3" in self._system.protocol else _gs_page), None
        while True:
            try:
                sizes, token = retried(fetch, self._system, bucket, start, token)
            except FileNotFoundError:  # There is no such bucket.
                return
            yield {f"{bucket}/{key}": size for key, size in sizes.items()}
            if not token:
                return

    def put_file(self, local: str, name: str) -> None:
        part = _UPLOAD_PART * (1 + os.path.getsize(local) // (_UPLOAD_PART * _MOST_PARTS))
        retried(lambda: self._system.put_file(local, name, callback=_UploadCount(), chunksize=part))

    def open(self, name: str, mode: str = "rb", **text_options: Any) -> IO[Any]:
        """Opens a file that reads through this store, where the client's own would make its requests unseen."""
        if mode not in ("r", "rb"):
            raise io.UnsupportedOperation(f"{name} is in object storage, so it can only be written whole.")
        file = AbstractBufferedFile(self, name, block_size=_READ_AHEAD)
        return file if mode == "rb" else io.TextIOWrapper(file, **text_options)


def _s3_page(system: Any, bucket: str, start: str, token: str | None) -> tuple[dict[str, int], str | None]:
    options = system.req_kw | ({"ContinuationToken": token} if token else {})
    page = system.call_s3("list_objects_v2", Bucket=bucket, Prefix=start, **options)
    return {entry["Key"]: entry["Size"] for entry in page.get("Contents", [])}, page.get("NextContinuationToken")


def _gs_page(system: Any, bucket: str, start: str, token: str | None) -> tuple[dict[str, int], str | None]:
    page = system.call("GET", "b/{}/o", bucket, prefix=start, pageToken=token, json_out=True)
    return {entry["name"]: int(entry["size"]) for entry in page.get("items", [])}, page.get("nextPageToken")


class _UploadCount(Callback):
    """Counts each part of an upload as it arrives."""

    _counted = 0

    def call(self, *_: Any, **__: Any) -> None:
        count_moved(self.value - self._counted)
        self._counted = self.value


class _Strict:
    """fsspec answers "no" when a request fails, and a run would take its manifest or checkpoints for missing."""

    __slots__ = ()

    @property
    def fs(self) -> Any:
        return _Store(super().fs)  # type: ignore[misc]

    def _kind(self: Any) -> str | None:
        try:
            return self.fs.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def exists(self, **_: Any) -> bool:
        return self._kind() is not None

    def is_file(self, **_: Any) -> bool:
        return self._kind() == "file"

    def is_dir(self, **_: Any) -> bool:
        return self._kind() == "directory"

    def read_bytes(self: Any) -> bytes:
        """Returns the file's content, in one request, so that it is whole even if it is replaced meanwhile."""
        return self.fs.cat_file(self.path)

    def write_bytes(self: Any, data: Any) -> int:
        """Replaces the file, which appears whole or not at all."""
        self.fs.pipe_file(self.path, data)
        count_moved(len(data))
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, *_: Any, **__: Any) -> int:
        self.write_bytes(data.encode(encoding or "utf-8"))
        return len(data)


class S3(_Strict, S3Path):
    """An s3:// path whose checks raise when a request fails."""

    __slots__ = ()


class GS(_Strict, GCSPath):
    """A gs:// path whose checks raise when a request fails."""

    __slots__ = ()


register_implementation("s3", S3, clobber=True)
register_implementation("gs", GS, clobber=True)
