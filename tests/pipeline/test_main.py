from importlib.metadata import version

from kernelrank.cli import main


def test_the_version_is_the_package_s(kernelrank):
    assert kernelrank("--version").stdout == f"kernelrank {version('kernelrank')}\n"


def test_no_command_lists_the_commands(kernelrank):
    assert "Start with `kernelrank demo`" in kernelrank(code=2).stderr


def test_help_fits_the_terminal_and_keeps_its_examples_whole(kernelrank):
    text, _, examples = kernelrank("demo", "--help", env={"COLUMNS": "50"}).stdout.partition("example:")
    assert max(map(len, text.splitlines())) <= 50
    assert "  kernelrank demo --device cpu --store demo-store\n" in examples


def test_ctrl_c_while_the_commands_load_prints_one_line(monkeypatch, capsys):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr(main, "build_parser", interrupted)
    assert main.main(["train"]) == 130
    assert capsys.readouterr().err.startswith("interrupted")
