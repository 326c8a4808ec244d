"""Users' text cannot drive the terminal, wherever a command shows it."""

import io
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from launch.display import ProgressDisplay, show_figures
from pipeline.config.load import load_config
from pipeline.errors import InputError
from pipeline.run import events

CLEAR, SPELLED = "\x1b[2J\x9b\r", r"\x1b[2J\x9b"


def on_a_terminal(statement):
    """What a program of ours writes there."""
    code = f"from launch.entry import *\ntext = {CLEAR!r}\ndef main():\n    {statement}\nrun_as_program(main)"
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stdout=theirs, stderr=theirs)
    os.close(theirs)
    written = b""
    with suppress(OSError):  # It has ended.
        while more := os.read(ours, 4096):
            written += more
    os.close(ours)
    return written.decode()


@pytest.mark.parametrize(
    "statement", ["print(text)", *(f"raise {kind}(text)" for kind in ("Failure", "OSError", "TypeError"))]
)
def test_results_errors_and_tracebacks_are_escaped(statement):
    written = on_a_terminal(statement)
    assert SPELLED in written and not {"\x1b", "\x9b"} & set(written)


def test_an_error_is_escaped_for_a_caller_in_python():
    with pytest.raises(InputError) as refusal:
        load_config("bert", [f"{CLEAR}=1"])
    assert f"`{SPELLED}\\r`" in str(refusal.value)


def test_notices_and_figures_are_escaped(capsys):
    events.notice(CLEAR)
    show_figures({CLEAR: 1}, as_json=False)
    assert all(stream.startswith(f"{SPELLED}\\r") for stream in capsys.readouterr())


def test_a_progress_bar_takes_no_text_for_markup(tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    with ProgressDisplay(tmp_path / "progress.json") as display:
        display.show({"kind": "begin", "task": "[/red]", "total": 2, "completed": 0})
        display.show({"kind": "advance", "task": "[/red]", "amount": 1, "detail": f"[link=x]{CLEAR}"})
    assert "[/red]" in stream.getvalue() and f"[link=x]{SPELLED}" in stream.getvalue()
