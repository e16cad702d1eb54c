"""CPU time and peak memory of every command and of its Python call, at one size and ten times it.

    python benchmarks/timing_table.py [--only NAME,NAME] [--inputs FOLDER]

A command is timed as a whole process, with Ray's processes if it starts any. A call is timed after
its imports, so its ratio shows how the work itself grows. It needs Linux and 2 GB of disk.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Case(NamedTuple):
    title: str
    command: str | None
    call: str | None
    size: int | None
    """The small N. In the command and the call, `@name` is the input of that name."""
    repeats: int = 1
    """A short call counts at its best: a virtual machine's first use of memory outweighs it."""


CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|nor_conv_3x3~2|"
CASES = {
    "help": Case("`--help`", "--help", None, None),
    "refusal": Case("A refused setting", "train darts-v2 digits --epochs 0 --out OUT", None, None),
    "demo": Case("`demo`", "demo --out OUT", None, None),
    "search": Case(
        "`search`, N evaluations",
        "search graph/cora --budget N --out OUT",
        "archferry.search('graph/cora', budget=N, out='OUT')",
        50,
    ),
    "search-table": Case(
        "`search`, a CSV of N rows",
        "search @table --out OUT",
        "archferry.search('@table', out='OUT')",
        100_000,
    ),
    "search-images": Case(
        "`search`, N images",
        "search @images --budget 2 --epochs 1 --out OUT",
        "archferry.search('@images', budget=2, epochs=1, out='OUT')",
        300,
    ),
    "meta-train": Case(
        "`meta-train`, N evaluations of 2 tasks",
        "meta-train graph/cora graph/citeseer --budget N --out OUT",
        "archferry.meta_train(['graph/cora', 'graph/citeseer'], budget=N, out='OUT')",
        50,
    ),
    "compare": Case(
        "`compare`, N seeds of 2 baselines",
        "compare graph/cora --searchers random,evolution --seeds N --workers 1 --out OUT",
        "archferry.compare('graph/cora', searchers='random,evolution', seeds=N, workers=1,"
        " out='OUT')",
        50,
    ),
    "adapt": Case(
        "`adapt`, an epoch of N images",
        "adapt @images @images --epochs 1 --set steps_per_epoch=null --out OUT",
        "archferry.adapt('@images', '@images', 'OUT', epochs=1, steps_per_epoch=None)",
        300,
    ),
    "train": Case(
        "`train`, an epoch of N images",
        f"train '{CELL}' @images --epochs 1 --out OUT",
        f"archferry.train('{CELL}', '@images', 'OUT', epochs=1)",
        300,
    ),
    "export": Case(
        "`export`, N cells", "export @trained --out OUT", "archferry.export('@trained', 'OUT')", 3
    ),
    "inspect": Case(
        "`inspect`, N cells",
        "inspect darts-v2 --set cells=N",
        "archferry.inspect('darts-v2', cells=N)",
        8,
        5,
    ),
    "sweep": Case(
        "`sweep`, N random searches",
        "sweep @sweep --out OUT",
        "archferry.sweep('@sweep', out='OUT')",
        10,
    ),
    "report": Case(
        "`report`, N searches",
        "report @searches --out OUT",
        "archferry.report('@searches', 'OUT')",
        10,
    ),
    "import": Case(
        "`import`, an archive of N records",
        "import @archive --out OUT.parquet",
        "archferry.import_table('@archive', 'OUT.parquet')",
        1562,
    ),
    "read": Case("`read_results`, N rows", None, "archferry.read_results('@results')", 100_000, 5),
    "pandas": Case(
        "`pandas.read_parquet`, the same",
        None,
        "pandas.read_parquet('@results/trials.parquet')",
        100_000,
        5,
    ),
}

# The first call pays for the imports, and is not counted.
CALLER = """
import json, sys, time
import archferry, pandas

seconds = []
for call in sys.argv[1:]:
    started = time.process_time()
    eval(call)
    seconds.append(time.process_time() - started)
print(json.dumps(seconds[1:]))
"""


def measured(arguments, status=0):
    """The CPU seconds of a process and all that it starts, its peak MB, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        seconds, ended = {}, None
        while not ended:
            time.sleep(0.1)
            # An ended process stays readable until it is waited for.
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            for member in (process, *process.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    seconds[member.pid] = sum(member.cpu_times()[:2])
        usage = os.wait4(process.pid, 0)[2]
        output.seek(0)
        text = output.read()
    if ended.si_status != status:
        raise SystemExit(f"{arguments} failed:\n{text}")
    return sum(seconds.values()), usage.ru_maxrss / 1024, text


def row(case, inputs, scratch):
    def filled(text, scale):
        text = re.sub(r"\bN\b", str((case.size or 0) * scale), text)
        text = text.replace("OUT", f"{tempfile.mkdtemp(dir=scratch)}/out")
        return re.sub(r"@(\w+)", lambda name: f"{inputs}/{name[1]}-{scale}", text)

    names = re.findall(r"@(\w+)", case.call or "")
    maker = Path(__file__).with_name("timing_inputs.py")
    subprocess.run([sys.executable, maker, inputs, *names], check=True)
    commands, calls = [], []
    for scale in ((1, 10) if case.size else (1,)) if case.command else ():
        arguments = ["-m", "archferry", *shlex.split(filled(case.command, scale))]
        commands.append(measured(arguments, 2 if case is CASES["refusal"] else 0))
    if case.call:
        scales = [1, *[1, 10] * case.repeats]
        text = measured(["-c", CALLER, *(filled(case.call, scale) for scale in scales)])[2]
        times = json.loads(text.splitlines()[-1])
        calls = [min(times[0::2]), min(times[1::2])]
    return [
        case.title,
        f"{case.size:,}" if case.size else "",
        ", ".join(f"{seconds:.3g}" for seconds, _, _ in commands),
        ", ".join(f"{peak:,.0f}" for _, peak, _ in commands),
        ", ".join(f"{seconds:.3g}" for seconds in calls),
        f"{calls[1] / calls[0]:.1f}" if calls else "",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(CASES))
    parser.add_argument("--inputs", help="A folder that keeps the inputs between runs.")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Job | N | Command, s | Its peak, MB | Python call, s | The call's ratio |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Path(arguments.inputs or scratch).resolve()
        inputs.mkdir(parents=True, exist_ok=True)
        for name in arguments.only.split(","):
            print(f"| {' | '.join(row(CASES[name], inputs, scratch))} |", flush=True)


if __name__ == "__main__":
    main()
