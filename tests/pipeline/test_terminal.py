"""Nothing that a file, a flag or a kernel says may reach a terminal as a command."""

import io
import logging
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.cli.main import main
from kernelrank.collector.slurm import cluster
from kernelrank.core.progress import Progress
from kernelrank.core.terminal import escaped, escaped_output, table

CODES = "\x1b[2J\x9b31m\x07\u202e"


def is_safe(text):
    return not any(unicodedata.category(c) in ("Cc", "Cs") or c == "\u202e" for c in text if c not in "\n\t")


@given(st.text(st.characters(max_codepoint=0x2100) | st.just("\udc9b")))
def test_any_text_is_made_safe_and_safe_text_is_left_alone(text):
    assert is_safe(escaped(text).replace("\r\n", "\n"))
    assert escaped(text) == text or not text.isprintable()


def test_a_cell_cannot_add_a_line_to_a_table():
    assert table([["name", "n"], ["a\nb", "12"]]) == "name   n\na\\nb  12"


def test_results_warnings_and_errors_are_all_escaped(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELRANK_STORE", f"store{CODES}")
    rows = [f"{2**n},{label}{CODES},{i},{n + i + 0.5}" for n in range(6) for i, label in enumerate("ab")]
    (file := tmp_path / f"t{CODES}.csv").write_text(
        "\n".join([f"tokens,instance,block{CODES},time_us", *rows])
    )
    for code, *arguments in (
        (0, "revisions"),
        (0, "import", file),
        (0, "prune"),
        (0, "export", "--out", f"e{CODES}.csv"),
        (2, "shapes", f"absent{CODES}"),
    ):
        assert main([*map(str, arguments)]) == code
        printed = "".join(capsys.readouterr())
        assert is_safe(printed) and "\\x1b[2J" in printed
    with pytest.raises(SystemExit):
        main(["revisions", f"--what{CODES}"])
    assert "unrecognized arguments: --what\\x1b[2J" in capsys.readouterr().err


def test_a_slurm_tasks_log_is_escaped(monkeypatch, capsys):
    def run_task(*_):
        logging.StreamHandler().emit(logging.makeLogRecord({"msg": f"crashed: {CODES}"}))

    monkeypatch.setattr(cluster, "run_task", run_task)
    cluster._run_on_node("store", "run", None)
    assert capsys.readouterr().err.startswith("crashed: \\x1b[2J\\x9b")


def test_a_progress_bar_still_moves_the_cursor(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    with escaped_output(), Progress(f"reading {CODES}", 2, "rows") as bar:
        bar.advance()
    assert "\rreading \\x1b[2J" in terminal.getvalue()
