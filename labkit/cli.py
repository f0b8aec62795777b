"""The `labkit` command."""

import argparse
import importlib
import itertools
import math
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from labkit import bench, lab
from labkit.bench import Case, report, workers
from labkit.bench.labbook import display, entries, export
from labkit.bench.labbook.records import expanded
from labkit.copies import Version
from labkit.lessons import BENCHMARKED
from labkit.sim import cards


def all_cases(seed: int | None = None) -> dict[str, Case]:
    """`seed` picks the random shapes. With none, they are those of the shipped recording."""
    from labkit.bench.suites import draw, shapes

    modules = (importlib.import_module(f"labkit.lessons.{name}.benchmarks") for name in BENCHMARKED)
    cases = [case for module in (*modules, shapes) for case in module.CASES] + draw.cases(seed)
    return {f"{case.chapter}/{case.name}": case for case in cases}


def main(argv: Sequence[str] | None = None) -> int:
    words, parser = list(sys.argv[1:] if argv is None else argv), _parser()
    try:
        if words[:1] == ["lab"]:
            words = lab.with_values_attached(words)
        arguments, rest = parser.parse_known_args(words)
        arguments.rest = rest
        if rest and (arguments.command is not _lab or arguments.copy_only or arguments.update):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        status = int(arguments.command(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # `head` has seen enough; Python must not flush to it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ValueError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="labkit", description="The Triton lab book's tools.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    lab_command = commands.add_parser(
        "lab",
        help="put the notebooks in a folder, and open JupyterLab",
        epilog="Other options, such as --port=9000, are passed on to JupyterLab.",
        allow_abbrev=False,
    )
    lab_command.add_argument(
        "folder", type=Path, nargs="?", metavar="DIR", help="--update defaults to the current one"
    )
    lab_command.add_argument("--copy-only", action="store_true", help="do not open JupyterLab")
    lab_command.add_argument(
        "--update",
        action="store_true",
        help="replace the notebooks that you have not changed, put new ones beside the others, "
        "and stop",
    )
    lab_command.set_defaults(command=_lab)

    measuring = commands.add_parser("bench", help="check and time kernels on this GPU")
    measuring.add_argument("cases", nargs="*", metavar="CASE", help="a chapter or a case (all)")
    measuring.add_argument("--list", action="store_true", help="name the cases and stop")
    measuring.add_argument("--recorded", action="store_true", help="show the shipped recordings")
    measuring.add_argument("--book", type=Path, metavar="FILE", help="show a lab book of yours")
    measuring.add_argument(
        "--export", type=Path, metavar="PAGE", help="write that book as one HTML file"
    )
    measuring.add_argument(
        "--add", type=Path, metavar="OTHER", help="add another book's entries to that book"
    )
    measuring.add_argument("--sweep", action="store_true", help="try other block sizes too")
    measuring.add_argument("--seed", type=int, help="picks the random shapes of `draw`")
    measuring.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="compile in so many processes first"
    )
    measuring.add_argument("--out", type=Path, metavar="FILE", help="append to this lab book")
    measuring.set_defaults(command=_bench)

    checking = commands.add_parser(
        "check",
        help="run a GPU script with no GPU, and name the bugs in its kernels",
        epilog="These options go before SCRIPT. The status is 0 if all was checked, with no error; "
        "1 after an error; and 3 if something was sampled or not checked, or nothing was launched.",
        allow_abbrev=False,
    )
    checking.add_argument("--arch", default="sm_90", metavar="CARD", help=f"one of {cards.CHOICES}")
    checking.add_argument("--json", type=Path, metavar="FILE", help="write the findings there too")
    checking.add_argument("--profile", action="store_true", help="add each kernel's profile")
    checking.add_argument("--strict", action="store_true", help="count warnings as errors")
    checking.add_argument("--seed", type=int, default=0, help="picks the programs' schedule")
    for limit in ("steps", "lanes"):
        checking.add_argument(f"--max-{limit}", type=int, metavar="N", help="a launch's limit")
    checking.add_argument("-m", action="store_true", help="take SCRIPT as the name of a module")
    checking.add_argument("script", metavar="SCRIPT")
    checking.add_argument("passed_on", nargs=argparse.REMAINDER, metavar="ARGUMENTS")
    checking.set_defaults(command=_check)

    grading = commands.add_parser(
        "grade",
        help="run notebooks, and say who has passed which tasks",
        epilog="This runs the code in the notebooks, with your rights. It changes none of them.",
    )
    grading.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a notebook, a folder or a zip",
    )
    grading.add_argument("--csv", type=Path, metavar="FILE", help="write the grades there too")
    grading.add_argument(
        "--timeout", type=float, default=600, metavar="SECONDS", help="for each notebook (600)"
    )
    grading.set_defaults(command=_grade)

    doctor = commands.add_parser("doctor", help="say what this machine can do, and test it")
    doctor.set_defaults(command=_doctor)
    return parser


def _lab(arguments: argparse.Namespace) -> bool:
    folder = arguments.folder and expanded(arguments.folder)
    if arguments.update:
        lab.update(folder)
        return False
    if folder is None:
        raise ValueError("name a folder for the notebooks, as in: labkit lab my-book")
    lab.copy(folder)
    if not arguments.copy_only:
        lab.start(folder, arguments.rest)
    return False


def _check(arguments: argparse.Namespace) -> int:
    from labkit.sim.report import Report
    from labkit.sim.script import run_script

    findings = Report(arguments.arch, arguments.strict, profiles={} if arguments.profile else None)
    options = {name: getattr(arguments, name) for name in ("seed", "max_steps", "max_lanes")}
    out = arguments.json and arguments.json.absolute()  # the script may change its folder
    if out and out.suffix == ".py":
        raise ValueError(f"--json {arguments.json} would overwrite a script; name a .json file")
    if out:
        out.write_text("")  # an unwritable path should fail now, and no old report should stay
    status = run_script(findings, arguments.script, arguments.passed_on, arguments.m, **options)
    if out:
        out.write_text(findings.as_json(status))
    return status


def _grade(arguments: argparse.Namespace) -> int:
    lab.needs_the_extra("grading", "nbclient", "ipykernel")
    from labkit.tasks import grading
    from labkit.tasks.grading import hand_ins, tables

    if not 0 < arguments.timeout < math.inf:
        raise ValueError(f"--timeout {arguments.timeout} must be a number of seconds above 0")
    out, status = arguments.csv, 0
    everyone: list[grading.Grades] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        found = hand_ins.find(arguments.paths, Path(scratch))
        if out:
            is_handed_in = out.is_file() and out.resolve() in map(Path.resolve, arguments.paths)
            if is_handed_in or out.suffix.lower() in (".ipynb", ".zip") or Version.of(out).cells:
                raise ValueError(f"--csv {out} would overwrite a notebook")
            out.open("a").close()  # an unwritable path should fail now, not after the grading
            found = [each for each in found if each.file.resolve() != out.resolve()]
        try:
            for grades in grading.grade_all(found, arguments.timeout):
                everyone.append(grades)
                print(f"labkit: graded {len(everyone)} of {len(found)}", file=sys.stderr)
        except KeyboardInterrupt:
            status, problem = 128 + signal.SIGINT, "was not graded before the interruption"
            everyone += [grading.Grades(e.name, problem=problem) for e in found[len(everyone) :]]
    if out:
        with out.open("w", encoding="utf-8-sig", newline="") as file:  # as Excel needs
            tables.write_csv(everyone, file)
    print(tables.as_text(everyone, shutil.get_terminal_size().columns))
    return status


def _doctor(_: argparse.Namespace) -> bool:
    from labkit.doctor import examine

    checkup = examine()
    print(checkup)
    return not checkup.ok


def _bench(arguments: argparse.Namespace) -> bool:
    cases = _chosen_cases(arguments.cases, arguments.seed)
    if arguments.jobs < 1:
        raise ValueError(f"--jobs {arguments.jobs} must be at least 1")
    if arguments.recorded and arguments.seed is not None:
        raise ValueError("--recorded shows the one draw that ships with labkit; leave out --seed")
    for option in ("export", "add"):
        if getattr(arguments, option) and not arguments.book:
            raise ValueError(f"--{option} needs a lab book: add --book FILE")
    if arguments.out and (arguments.recorded or arguments.book):
        print(f"labkit: nothing is measured, so {arguments.out} is not written", file=sys.stderr)
    if arguments.book and not arguments.list:
        _book(arguments, cases)
        return False
    _refuse_unknown(arguments.cases, list(cases))
    if arguments.list:
        print("\n".join(f"{name:24} {case.title}" for name, case in cases.items()))
        return False
    if not arguments.recorded and not torch.cuda.is_available():
        raise ValueError("measuring needs a CUDA GPU; `labkit bench --recorded` shows ours")
    out = None if arguments.recorded else arguments.out
    if out:
        bench.append(out, [])  # an unwritable path should fail now, not after the measuring
    broken = False
    runs: Iterator[Iterable[bench.Record]]
    if arguments.recorded:
        shipped = (
            report.latest(bench.recordings(c.chapter)).get(c.name, []) for c in cases.values()
        )
        runs = (run if arguments.sweep else report.best(run) for run in shipped)
    else:
        chosen = partial(_chosen_cases, arguments.cases, arguments.seed)
        runs = workers.measure_all(chosen, arguments.jobs, arguments.sweep)
    for (name, case), run in zip(cases.items(), runs, strict=True):
        records = iter(run)
        first = list(itertools.islice(records, 1))  # its title has the size that fits this GPU
        print(f"\n{name}: {(first[0] if first else case).title}")
        for record in itertools.chain(first, records):
            if out:
                bench.append(out, [record])
            print(report.line(record, case), flush=True)
            broken |= record.role != "peer" and record.status in ("wrong", "failed")
    return broken


def _book(arguments: argparse.Namespace, cases: dict[str, Case]) -> None:
    if arguments.add:
        print(entries.merge(arguments.book, arguments.add))
    everything, problems = entries.load(arguments.book)
    if problems and not everything:
        raise ValueError(problems[0])
    for problem in problems:
        print(f"labkit: {problem}", file=sys.stderr)
    wanted = set(arguments.cases)
    _refuse_unknown(arguments.cases, [*cases, *(entry.name for entry in everything)])
    chosen = [e for e in everything if not wanted or wanted & {e.name, e.first.chapter}]
    if arguments.export:
        lab.needs_the_extra("exporting", "IPython")
        from labkit.ui.charts import chart_html

        names = " ".join(arguments.cases)
        print(export.write(arguments.export, arguments.book, chosen, names, chart_html))
        return
    for entry in chosen:
        print(f"\n{display.as_text(entry, cases.get(entry.name), arguments.sweep)}")
    if not chosen:
        print(f"{arguments.book} has no runs{' of those cases' if wanted else ''}")


def _chosen_cases(wanted: Sequence[str], seed: int | None) -> dict[str, Case]:
    """In the order asked for. All of them, if none is."""
    known = all_cases(seed)
    named = {n: case for word in wanted for n, case in known.items() if word in (n, case.chapter)}
    return named if wanted else known


def _refuse_unknown(wanted: Sequence[str], names: Sequence[str]) -> None:
    known = {*names, *(name.partition("/")[0] for name in names)}
    if unknown := [word for word in wanted if word not in known]:
        raise ValueError(
            f"no chapter or case is called {unknown[0]!r}; `labkit bench --list` has them"
        )


if __name__ == "__main__":
    sys.exit(main())
