"""Runs every example, and each document's Python blocks in order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# One process spares the imports. Each program must still turn 64-bit mode on itself.
RUNNER = """
import runpy, sys, jax
for program in sys.argv[1:]:
    jax.config.update("jax_enable_x64", False)
    print(end="\\f")
    runpy.run_path(program, run_name="__main__")
"""


def run(programs, folder):
    """What each printed."""
    command = [sys.executable, "-c", RUNNER, *programs]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not re.search(r"\bnan\b", done.stdout), done.stdout
    return done.stdout.split("\f")[1:]


# What each example must print: a pattern, and the range of the number in it.
CLAIMS = {
    "aggregated_features": [
        ("own features: .* (.*)", 0.9, 2),
        ("aggregated .* (.*)", 0, 0.6),
    ],
    "barbell": [(r"before.* RMSE (\S*),", 0.8, 2), (r"after.* RMSE (\S*),", 0, 0.6)],
    "classification": [
        (r"only: accuracy (\S*),", 0.8, 1),
        (r"features: accuracy (\S*),", 0.85, 1),
    ],
    "counts": [
        ("Smoothed .* RMSE (.*)", 0, 0.25),
        (r"Coefficient (\S*)", 0.15, 0.25),
        (r"(\d*)% rightly", 90, 100),
    ],
    "graph_and_time": [(r"gaps: off by (\d*)", 0, 25), (r"tomorrow\D*(\d*)", 0, 60)],
    "large_network": [
        (r"lengthscale +(\S*)", 52, 68),
        (r"obs_stddev +(\S*)", 0.09, 0.11),
    ],
    "named_vertices": [(r"R² (\S*),", 0.1, 1)],
    "thompson_sampling": [(r"56 tried.* (\S*) off", 0, 0.2)],
}


def test_examples(tmp_path):
    examples = sorted(ROOT.glob("examples/*.py"))
    for example, printed in zip(examples, run(examples, tmp_path), strict=True):
        for pattern, low, high in CLAIMS[example.stem]:
            assert low <= float(re.search(pattern, printed)[1]) <= high, printed
        for picture in re.findall(r'savefig\("(.*?)"', example.read_text()):
            assert (tmp_path / picture).stat().st_size > 10_000


def test_code_blocks(tmp_path):
    programs = [tmp_path / f"{document.stem}.py" for document in DOCUMENTS]
    for document, program in zip(DOCUMENTS, programs, strict=True):
        program.write_text("\n".join(BLOCK.findall(document.read_text())))
    assert len(run(programs, tmp_path)) == len(DOCUMENTS)


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda p: p.name)
def test_links_lead_somewhere(document):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", document.read_text())
    assert [t for t in targets if not (document.parent / t).exists()] == []
