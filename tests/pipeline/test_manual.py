"""The README's snippets run, and the manual's links and its list of variables are whole."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelrank.cli.main import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def snippets():
    """All but the first, whose commands .ci/run runs itself."""
    return BLOCK.findall(PAGES[0].read_text())[1:]


@pytest.mark.exhaustive
def test_the_snippets_that_need_no_gpu_run_as_written(tmp_path):
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    env = {name: value for name, value in os.environ.items() if name != "KERNELRANK_STORE"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    runnable = [(language, code) for language, code in snippets() if not code.startswith("# Needs")]
    assert len(runnable) >= 5
    for language, code in runnable:
        script = tmp_path / f"snippet.{language}"
        script.write_text(code)
        command = {"sh": ["bash", "-e"], "python": [sys.executable]}[language]
        done = subprocess.run([*command, script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and done.stdout, code + done.stderr


def test_the_commands_that_need_a_gpu_have_real_flags():
    lines = [line for _, code in snippets() if code.startswith("# Needs") for line in code.splitlines()]
    commands = [words for line in lines for words in re.findall(r"kernelrank ([^#&]*)", line)]
    assert commands and all(build_parser().parse_args(words.split()).handler for words in commands)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()]


def test_every_environment_variable_is_documented():
    read = re.compile(
        r"""(?:environ(?:\.get\(|\.setdefault\(|\[)|getenv\(|_VARIABLE = )\s*"([A-Z][A-Z_]+)\""""
    )
    found = {
        name
        for folder, _, files in os.walk(ROOT / "src/kernelrank", followlinks=True)
        for file in files
        if file.endswith((".py", ".c"))
        for name in read.findall(Path(folder, file).read_text())
    }
    documented = set(re.findall(r"[A-Z][A-Z_]+", (ROOT / "docs/environment.md").read_text()))
    assert "KERNELRANK_STORE" in found and not found - documented
