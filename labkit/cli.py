"""The `labkit` command."""

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from labkit import bench, lab
from labkit.bench import Case, Record, book, report
from labkit.lessons import CHAPTERS


def all_cases() -> dict[str, Case]:
    names = [*(f"{chapter}.benchmarks" for chapter in CHAPTERS), "shapes"]
    modules = (importlib.import_module(f"labkit.lessons.{name}") for name in names)
    return {f"{case.chapter}/{case.name}": case for module in modules for case in module.CASES}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="labkit", description="The Triton lab book's tools.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    opening = commands.add_parser(
        "lab",
        help="put the notebooks in a folder, and open JupyterLab",
        epilog="Other options, such as --port=9000, are passed on to JupyterLab.",
        allow_abbrev=False,
    )
    opening.add_argument("folder", type=Path, metavar="DIR", help="files there are never replaced")
    opening.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    opening.set_defaults(command=_lab)

    measuring = commands.add_parser("bench", help="check and time kernels on this GPU")
    measuring.add_argument("cases", nargs="*", metavar="CASE", help="a chapter or a case (all)")
    measuring.add_argument("--list", action="store_true", help="name the cases and stop")
    measuring.add_argument("--recorded", action="store_true", help="show the shipped recordings")
    measuring.add_argument("--book", type=Path, metavar="FILE", help="show a lab book of yours")
    measuring.add_argument("--sweep", action="store_true", help="try other block sizes too")
    measuring.add_argument("--out", type=Path, metavar="FILE", help="append to this lab book")
    measuring.set_defaults(command=_bench)

    checking = commands.add_parser(
        "check",
        help="run a GPU script with no GPU, and name the bugs in its kernels",
        epilog="These options go before SCRIPT. The status is 1 after an error, and else 0.",
        allow_abbrev=False,
    )
    checking.add_argument("--arch", default="sm_90", help="the GPU to stand in for (sm_90)")
    checking.add_argument("--profile", action="store_true", help="add each kernel's profile")
    checking.add_argument("--strict", action="store_true", help="count warnings as errors")
    checking.add_argument("--seed", type=int, default=0, help="picks the programs' schedule")
    for limit in ("steps", "lanes"):
        checking.add_argument(f"--max-{limit}", type=int, metavar="N", help="a launch's limit")
    checking.add_argument("script", type=Path, metavar="SCRIPT")
    checking.add_argument("passed_on", nargs=argparse.REMAINDER, metavar="ARGUMENTS")
    checking.set_defaults(command=_check)

    grading = commands.add_parser(
        "grade",
        help="run notebooks, and say who has passed which tasks",
        epilog="This runs the code in the notebooks, with your rights. It changes none of them.",
    )
    grading.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a notebook or folder")
    grading.add_argument("--csv", type=Path, metavar="FILE", help="write the grades there too")
    grading.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="for each notebook (600)"
    )
    grading.set_defaults(command=_grade)

    doctor = commands.add_parser("doctor", help="say what this machine can do, and test it")
    doctor.set_defaults(command=_doctor)

    arguments, rest = parser.parse_known_args(argv)
    arguments.rest = rest
    if arguments.rest and (arguments.command is not _lab or arguments.copy_only):
        parser.error(f"unrecognized arguments: {' '.join(arguments.rest)}")
    try:
        return int(arguments.command(arguments))
    except (OSError, ValueError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2


def _lab(arguments: argparse.Namespace) -> bool:
    folder = arguments.folder.expanduser()
    first_visit = not (folder / lab.notebooks()[0].name).exists()
    lab.copy(folder)
    if not arguments.copy_only:
        command = lab.command(folder, arguments.rest, first_visit)
        sys.stdout.flush()
        os.execv(command[0], command)
    return False


def _check(arguments: argparse.Namespace) -> int:
    from labkit.sim.checker.report import Run
    from labkit.sim.checker.script import run_script

    limits = {name: getattr(arguments, name) for name in ("max_steps", "max_lanes")}
    given = {name: limit for name, limit in limits.items() if limit is not None}
    run = Run(arguments.arch, profiled=arguments.profile, seed=arguments.seed, **given)
    return run_script(run, arguments.script, arguments.passed_on, arguments.strict)


def _grade(arguments: argparse.Namespace) -> bool:
    if not all(map(importlib.util.find_spec, ("IPython", "matplotlib", "ipywidgets"))):
        raise ValueError('grading needs what the notebooks need: pip install "triton-labkit[lab]"')
    from labkit.lessons import grading
    from labkit.lessons.grading import tables

    notebooks, out = grading.notebooks_in(arguments.paths), arguments.csv
    if not 0 < arguments.timeout < math.inf:
        raise ValueError(f"--timeout {arguments.timeout} must be a number of seconds above 0")
    if out and (out.suffix.lower() == ".ipynb" or out.resolve() in map(Path.resolve, notebooks)):
        raise ValueError(f"--csv {out} would overwrite a notebook")
    if out:
        out.open("a").close()  # an unwritable path should fail now, not after the grading
    everyone = []
    for grades in grading.grade_all(notebooks, arguments.timeout):
        everyone.append(grades)
        print(f"labkit: graded {len(everyone)} of {len(notebooks)}", file=sys.stderr)
    if out:
        with out.open("w", encoding="utf-8-sig", newline="") as file:  # as Excel needs
            tables.write_csv(everyone, file)
    print(tables.as_text(everyone))
    return False


def _doctor(_: argparse.Namespace) -> bool:
    from labkit.doctor import examine

    checkup = examine()
    print(checkup)
    return not checkup.ok


def _bench(arguments: argparse.Namespace) -> bool:
    known = all_cases()
    cases: dict[str, Case] = {}
    for wanted in arguments.cases or (*CHAPTERS, "shapes"):
        if not (found := {n: case for n, case in known.items() if wanted in (n, case.chapter)}):
            raise ValueError(
                f"no chapter or case is called {wanted!r}; `labkit bench --list` has them"
            )
        cases |= found
    if arguments.list:
        print("\n".join(f"{name:24} {case.title}" for name, case in cases.items()))
        return False
    if arguments.out and (arguments.recorded or arguments.book):
        print(f"labkit: nothing is measured, so {arguments.out} is not written", file=sys.stderr)
    if arguments.book:
        _show_book(arguments.book, cases, arguments.sweep, everything=not arguments.cases)
        return False
    if not arguments.recorded and not torch.cuda.is_available():
        raise ValueError("measuring needs a CUDA GPU; `labkit bench --recorded` shows ours")
    out = None if arguments.recorded else arguments.out
    if out:
        bench.append(out, [])  # an unwritable path should fail now, not after the measuring
    broken = False
    for name, case in cases.items():
        print(f"\n{name}: {case.title}")
        if arguments.recorded:
            run = report.latest(bench.recordings(case.chapter)).get(case.name, [])
            records = iter(run if arguments.sweep else report.best(run))
        else:
            records = bench.measure(case, sweep=arguments.sweep)
        for record in records:
            print(_line(record, case), flush=True)
            broken |= record.role != "peer" and record.status in ("wrong", "failed")
            if out:
                bench.append(out, [record])
    return broken


def _show_book(path: Path, cases: dict[str, Case], sweep: bool, everything: bool) -> None:
    records, problems = book.scan(path)
    for problem in problems:
        print(f"labkit: {problem}", file=sys.stderr)
    runs = report.runs(r for r in records if everything or f"{r.chapter}/{r.case}" in cases)
    for run in runs:
        first, name = run[0], f"{run[0].chapter}/{run[0].case}"
        lines = [f"{name}: {first.title}"]
        lines += [_line(r, cases.get(name)) for r in (run if sweep else report.best(run))]
        lines += [f"  {k}: {text}" for k in ("prediction", "note") if (text := getattr(first, k))]
        # A book may come from someone else, so its text must not steer the terminal.
        text = "\n".join(["", *lines])
        print("".join(c if c.isprintable() or c == "\n" else "?" for c in text))
    if not runs:
        print(f"{path} has no runs{'' if everything else ' of those cases'}")


def _line(record: Record, case: Case | None) -> str:
    config = " ".join(f"{key}={value}" for key, value in (record.config or {}).items())
    if record.status != "ok":
        return f"  {record.method:24}{record.status}: {record.reason}  {config}".rstrip()
    remark = record.origin if record.role == "ceiling" else config
    if (
        case
        and case.target
        and record.method == case.methods[0].name
        and not config
        and record.ratio
    ):
        remark = f"target {case.target:.2f}×: {'met' if record.ratio <= case.target else 'MISSED'}"
    spread = (
        f"{record.p10_us:.1f} to {record.p90_us:.1f}" if record.p10_us and record.p90_us else ""
    )
    return f"  {record.method:24}{report.cell(record):>22}  {spread:>20}  {remark}".rstrip()


if __name__ == "__main__":
    sys.exit(main())
