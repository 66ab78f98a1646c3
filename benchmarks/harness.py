"""Runs each measured program in a process of its own and keeps its result."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from tasks import make_task

HERE = Path(__file__).parent
WORK = HERE / ".work"
# Peers whose requirements clash with ours run from their own environments.
INTERPRETERS = {
    "geometric": "GEOMETRIC_KERNELS_PYTHON",
    "fast_graph_gp": "TORCH_PYTHON",
    "botorch": "TORCH_PYTHON",
    "torch": "TORCH_PYTHON",
}


def task_file(name, observed, lengthscale):
    path = WORK / f"{name}_{observed}_{lengthscale}.npz"
    if not path.exists():
        WORK.mkdir(exist_ok=True)
        np.savez(path, **make_task(name, observed, lengthscale))
    return path


class Harness:
    """``resume`` reuses finished measurements; ``only`` limits what may run."""

    def __init__(self, resume, only=None):
        self.resume = resume
        self.only = only

    def __call__(self, program, side, graph, observed, lengthscale=5, **options):
        """The figures that ``programs.<program>`` returns; empty if it was skipped."""
        task = task_file(graph, observed, lengthscale)
        call = json.dumps([program, side, task.name, options], sort_keys=True)
        name = f"{side}_{hashlib.sha1(call.encode()).hexdigest()[:12]}.json"
        saved = WORK / name
        if self.resume and saved.exists():
            return json.loads(saved.read_text())
        python = sys.executable
        if side in INTERPRETERS:
            python = os.environ.get(INTERPRETERS[side])
        if python is None or (self.only and side not in self.only):
            return {}
        print(f"running {call}", file=sys.stderr, flush=True)
        command = [python, HERE / "programs.py", call, task, saved]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            print(done.stderr[-2000:], file=sys.stderr)
            return {}
        print(saved.read_text(), file=sys.stderr, flush=True)
        return json.loads(saved.read_text())


def ratio(peer, ours, key="seconds"):
    return peer.get(key, np.nan) / ours.get(key, np.nan)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(title, header, rows):
    def cell(value):
        if isinstance(value, str):
            return value
        if value is None or np.isnan(value):
            return "–"
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    print(f"\n### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
