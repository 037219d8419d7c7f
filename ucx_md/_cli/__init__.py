"""Parse the `ucx-md` command's arguments, run the subcommand, and choose the exit status."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from ucx_md import options
from ucx_md._base.errors import Error, InvalidParamError
from ucx_md._bench import GROUPS
from ucx_md._cli import bench, doctor, info, machine, output, variables
from ucx_md._domains.variables import misspelt_variables

_log = logging.getLogger("ucx_md")


def _positive(name: str, parse: Callable[[str, object], int]) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            number = parse(name, text)
        except InvalidParamError as error:
            raise argparse.ArgumentTypeError(error) from None
        if not number:
            raise argparse.ArgumentTypeError(f"{name}={text!r}: use more than 0")
        return number

    return convert


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r}: use names, with commas between them")
    return names


def _groups(text: str) -> list[str]:
    names = _names(text.lower())
    for name in names:
        if name not in GROUPS:
            raise argparse.ArgumentTypeError(f"there is no {name!r}; use {', '.join(GROUPS)}")
    return names


def _parser() -> argparse.ArgumentParser:
    verbose = "log to stderr; twice for more"
    parser = argparse.ArgumentParser(
        prog="ucx-md", description="Inspect, check and measure this machine's memory domains."
    )
    parser.add_argument("--version", action="version", version=f"ucx_md {machine.version()}")
    parser.add_argument("-v", "--verbose", action="count", default=0, help=verbose)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"ucx-md {name}: {summary}.")
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        sub.add_argument("-v", "--verbose", action="count", default=argparse.SUPPRESS, help=verbose)
        return sub

    command("info", "print each domain's attributes, or why it is unavailable")

    sub = command("doctor", "check the machine, try each domain, and say what to change")
    sub.add_argument(
        "--require",
        type=_names,
        action="extend",
        default=[],
        metavar="DOMAIN[,...]",
        help="exit with 1 unless these domains work",
    )
    sub.add_argument(
        "--size",
        type=_positive("size", options.parse_size),
        default="1M",
        help="how much memory each round trip registers, such as 8G (default: 1M)",
    )

    sub = command("bench", "measure this machine, each figure beside its baseline")
    sub.add_argument(
        "groups", nargs="*", type=_groups, metavar="GROUP", help=f"{', '.join(GROUPS)} (all)"
    )
    sub.add_argument("--quick", action="store_true", help="smaller sizes and fewer rounds")
    sub.add_argument("--mpi", action="store_true", help="under mpirun: bandwidth between ranks")
    sub.add_argument(
        "--pairs",
        type=_positive("pairs", options.parse_count),
        metavar="N",
        help="with --mpi: measure only N pairs of ranks, evenly spread",
    )
    return parser


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    output.start_logging(max(logging.WARNING - 10 * arguments.verbose, logging.DEBUG))
    if arguments.command == "doctor":
        return doctor.run(arguments.require, arguments.size, arguments.json)
    for message in misspelt_variables():
        _log.warning("%s", message)
    if arguments.command == "info":
        return info.run(arguments.json)
    if problems := list(variables.bad_values()):
        raise InvalidParamError("; ".join(problems))
    if arguments.mpi:
        if arguments.groups:
            parser.error("--mpi takes no GROUP")
        return bench.run_mpi(arguments.pairs, arguments.quick, arguments.json)
    if arguments.pairs:
        parser.error("--pairs needs --mpi")
    groups = dict.fromkeys(name for names in arguments.groups for name in names)
    return bench.run(list(groups or GROUPS), arguments.quick, arguments.json)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except Error as error:
        _log.error("%s", error, exc_info=_log.isEnabledFor(logging.INFO))
        return 2 if isinstance(error, InvalidParamError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Point stdout at /dev/null. Otherwise the interpreter flushes the broken pipe again at
        # exit, and prints an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
