"""From users' labelled files to records."""

from preprocess.task_files.reading import TaskFile, read_task

__all__ = ["TaskFile", "read_task"]
