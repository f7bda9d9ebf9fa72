"""The command: a thin shell over the library."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import click

from .errors import OnnxMergeError, OutputError, UsageError, printable, translated
from .options import CLUSTERINGS, METHODS, TASKS, Options, check_suffix
from .progress import Progress
from .settings import EFFORTS

FILE = click.Path(path_type=Path, readable=False)
EPILOG = "Exit codes: 0 written; 1 unusable model or data; 2 usage; 3 target unreachable or gate failed."
# Looked up by name, since Windows lacks some of them.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


class _Command(click.Command):
    """A click command whose error messages are single lines that are safe to print on a terminal."""

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        """Run the command, and turn any failure into one line on stderr and an exit code."""
        try:
            return super().main(*arguments, **keywords)
        except Exception as error:
            failure = error if isinstance(error, OnnxMergeError) else translated(error)
            _try_write(sys.stdout, "")  # drops what a full stdout still holds
            _try_write(sys.stderr, f"Error: {printable(str(failure))}\n")
            sys.exit(failure.exit_code)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments. click's usage errors quote some of them as they came, so these are escaped."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message()), error.ctx) from None


@click.command(
    cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}, epilog=EPILOG
)
@click.argument("source", metavar="IN.onnx", type=FILE)
@click.argument("out", metavar="[OUT.onnx]", type=FILE, required=False)
@click.option(
    "--max-drop",
    type=float,
    metavar="D",
    help="Lose at most D points of score, such as accuracy. With no other target, find the fastest such model.",
)
@click.option("--speedup", type=float, metavar="X", help="Run at least X times faster, as measured here.")
@click.option(
    "--retention", type=float, metavar="R", help="Keep share R of each hidden layer's neurons, channels or heads."
)
@click.option("--params", type=float, metavar="F", help="Keep at most share F of the parameters.")
@click.option("--macs", type=float, metavar="F", help="Keep at most share F of the multiply-accumulates.")
@click.option(
    "--max-error",
    type=float,
    metavar="E",
    help="Refuse a result whose outputs move by more than share E of their spread; inf accepts any. "
    "With no other target, find the smallest model within E.",
)
@click.option("--quantize", is_flag=True, help="Also quantise the model to int8.")
@click.option(
    "--data", type=FILE, metavar="PATH", help="Sample inputs: .npy, .npz, .csv, .txt, or a folder of arrays or images."
)
@click.option(
    "--labels", metavar="PATH|COLUMN", help="Each sample's class or target. Used for scoring, never for training."
)
@click.option(
    "--tokenizer",
    type=FILE,
    metavar="FILE",
    help="The tokenizer, where --data is text.  [default: tokenizer.json beside IN]",
)
@click.option("--text", multiple=True, metavar="COLUMN", help="The column that holds the text; twice for pairs.")
@click.option("--samples", type=int, metavar="N", help="How many inputs to use or synthesise.")
@click.option("--seed", type=int, metavar="N", help="The same seed gives the same bytes.  [default: 0]")
@click.option("--input-shape", multiple=True, metavar="NAME:1,3,224,224", help="The shape of a synthetic input.")
@click.option("--input-range", multiple=True, metavar="[NAME:]LO,HI", help="The range of a synthetic input.")
@click.option("--image-mean", metavar="M[,M,M]", help="Subtracted from images, after scaling them to 0..1.")
@click.option("--image-std", metavar="S[,S,S]", help="Images are then divided by this.")
@click.option("--method", type=click.Choice(METHODS), help="How to remove units.  [default: auto]")
@click.option("--cluster", type=click.Choice(CLUSTERINGS), help="What m-av and m-logit cluster by.  [default: weight]")
@click.option("--sparsity", type=float, metavar="S", help="First zero the smallest share S of the weights.")
@click.option("--keep", multiple=True, metavar="GLOB", help="Protect the matching layers from every lossy change.")
@click.option("--layer", multiple=True, metavar="GLOB=R", help="Give the matching groups their own retention.")
@click.option("--round-to", type=int, metavar="N", help="Make narrowed widths multiples of N.")
@click.option(
    "--task",
    type=click.Choice(TASKS),
    metavar="NAME",
    help="What the model does, if the tool's guess is wrong.",
)
@click.option("--effort", type=click.Choice(list(EFFORTS)), help="How hard to win accuracy back.  [default: normal]")
@click.option(
    "--moves",
    metavar="narrow,factor,tokens,blocks,resolution",
    help="The kinds of change that may be used to meet a target.  [default: all, but resolution only with --data]",
)
@click.option("--plan", metavar="SIZES", help="Repeat an earlier result, from the `rebuild` field of its report.")
@click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: CPU]")
@click.option("--threads", type=int, metavar="N", help="Threads for onnxruntime and BLAS.  [default: all cores]")
@click.option(
    "--inspect", is_flag=True, help="List what can be narrowed, and the smallest reachable size; write no model."
)
@click.option("--compare", type=FILE, metavar="OTHER.onnx", help="Report on another model against IN; write no model.")
@click.option("--report", type=FILE, metavar="FILE", help="Write the full report, as .json or .html.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing but errors.")
@click.version_option(package_name="onnx-merge")
def main(
    source: Path,
    out: Path | None,
    inspect: bool,
    compare: Path | None,
    report: Path | None,
    quiet: bool,
    **options: Any,
) -> None:
    """Make a trained ONNX model smaller and faster. With no target, only dead and duplicate units go.

    IN may be a folder that holds one model, such as a Hugging Face snapshot.

    \b
      onnx-merge in.onnx out.onnx --max-drop 1 --data inputs.npy --labels labels.npy
      onnx-merge in.onnx out.onnx --retention 0.3
      onnx-merge in.onnx out.onnx --macs 0.5 --data inputs.npy
      onnx-merge in.onnx --inspect
      onnx-merge in.onnx --compare other.onnx --data inputs.npy
    """
    _check_mode(out, inspect, compare)
    _handle_stop_signals()
    summary = _run(source, out, compare, report, quiet, options)
    if quiet:
        return
    printed = _try_write(sys.stdout, f"{summary}\n")
    if not (printed or out or report):  # the summary was the only result
        raise OutputError("cannot write to standard output")


def _check_mode(out: Path | None, inspect: bool, compare: Path | None) -> None:
    """Require exactly one of OUT, `--inspect` and `--compare`."""
    if inspect and compare:
        raise click.UsageError("give --inspect or --compare, not both")
    if out and (inspect or compare):
        flag = "--inspect" if inspect else "--compare"
        raise click.UsageError(f"{flag} writes no model: leave out OUT.onnx")
    if not (out or inspect or compare):
        raise click.UsageError("give OUT.onnx, or --inspect, or --compare OTHER.onnx")


def _try_write(stream: TextIO | None, text: str) -> bool:
    """Write text, and return whether that worked.

    A broken stream is closed, or Python would fail on it again as it exits.
    """
    if stream is None:
        return False
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError, ValueError:
        with suppress(OSError):
            stream.close()
    return not stream.closed


def _handle_stop_signals() -> None:
    for number in STOP_SIGNALS:
        under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, _stop)


def _stop(number: int, frame: object) -> None:
    """Exit by unwinding the stack, so that temporary files are removed. A second signal must not interrupt that."""
    for other in STOP_SIGNALS:
        signal.signal(other, signal.SIG_IGN)
    _try_write(sys.stderr, "Stopped.\n")
    sys.exit(128 + number)  # the shell's code for a process that a signal ended


def _run(
    source: Path, out: Path | None, other: Path | None, report_path: Path | None, quiet: bool, options: dict[str, Any]
) -> str:
    """Compress `source` to `out`, compare it with `other`, or else inspect it. Write the files, and return the summary.

    The library is imported here, so that `--help` and usage errors need not wait for it.
    """
    Options.of(options)
    wants_html = report_path is not None and check_suffix(report_path) == ".html"
    # numpy and scipy each bring an OpenBLAS, whose idle threads would spin for 2²⁶ cycles while the other works.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    from . import api
    from .io.locate import locate
    from .io.save import staged

    source = locate(source)
    if other:
        other = locate(other)
    if report_path:
        _check_report_path(report_path, models=[source, out, other])
    for path in (out, report_path):
        if path:
            _check_output_path(path, options)

    result = None
    with _progress_bar(quiet) as progress:
        if out:
            result = api.compress(source, progress=progress, **options)
            report = result.report
        elif other:
            report = api.compare(source, other, progress=progress, **options)
        else:
            report = api.inspect(source, predict=wants_html, progress=progress, **options)
    summary = "" if quiet else str(report)

    # The report is written first and renamed last, so that a failure of either file leaves both as they were.
    with ExitStack() as stack:
        if report_path:
            temporary = stack.enter_context(staged(report_path))
            temporary.write_bytes(report.render(report_path))
        if result and out:
            result.save(out)
    return summary


def _check_report_path(report_path: Path, models: list[Path | None]) -> None:
    if any(model.resolve() == report_path.resolve() for model in models if model):
        raise UsageError("--report needs a file of its own")


def _check_output_path(path: Path, options: dict[str, Any]) -> None:
    """Fail before any work is done if a file cannot be written, or would overwrite the data."""
    from .data.readers import folder
    from .io.save import check_apart, check_writable

    check_apart(path, folder.files(options["data"], options["labels"], options["tokenizer"]))
    check_writable(path)


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Progress | None]:
    """Yield a callback that draws a progress bar, or None if stderr is a log and not a terminal."""
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total)
