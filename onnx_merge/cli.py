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
STOPPING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]


class _Command(click.Command):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        """Every failure ends in one line and an exit code."""
        try:
            return super().main(*arguments, **keywords)
        except Exception as error:
            failure = error if isinstance(error, OnnxMergeError) else translated(error)
            _say(sys.stdout, "")  # drops what a full stdout still holds
            _say(sys.stderr, f"Error: {printable(str(failure))}\n")
            sys.exit(failure.exit_code)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click's usage errors quote the arguments, some of them as they came."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message()), error.ctx) from None


@click.command(
    cls=_Command, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}, epilog=EPILOG
)
@click.argument("source", metavar="IN.onnx", type=FILE)
@click.argument("out", metavar="[OUT.onnx]", type=FILE, required=False)
@click.option("--max-drop", type=float, metavar="D", help="Lose at most D points. Alone: the fastest such model.")
@click.option("--speedup", type=float, metavar="X", help="Run at least X times faster, as measured here.")
@click.option("--retention", type=float, metavar="R", help="Keep share R of the units of each hidden group.")
@click.option("--params", type=float, metavar="F", help="Keep at most share F of the parameters.")
@click.option("--macs", type=float, metavar="F", help="Keep at most share F of the multiply-accumulates.")
@click.option(
    "--max-error",
    type=float,
    metavar="E",
    help="Alone: the smallest model within E. With a target: the gate; inf lifts it.",
)
@click.option("--quantize", is_flag=True, help="Finish with int8.")
@click.option(
    "--data", type=FILE, metavar="PATH", help="Inputs: .npy, .npz, .csv, .txt, or a folder of feeds or images."
)
@click.option("--labels", metavar="PATH|COLUMN", help="For each sample, its class or target. They only judge.")
@click.option("--tokenizer", type=FILE, metavar="FILE", help="--data is text.  [default: tokenizer.json beside IN]")
@click.option("--text", multiple=True, metavar="COLUMN", help="The column that holds the text; twice for pairs.")
@click.option("--samples", type=int, metavar="N", help="How many inputs to use or synthesise.")
@click.option("--seed", type=int, metavar="N", help="The same seed gives the same bytes.  [default: 0]")
@click.option("--input-shape", multiple=True, metavar="NAME:1,3,224,224", help="The shape of a synthetic input.")
@click.option("--input-range", multiple=True, metavar="[NAME:]LO,HI", help="The range of a synthetic input.")
@click.option("--image-mean", metavar="M[,M,M]", help="Subtracted from images, after scaling them to 0..1.")
@click.option("--image-std", metavar="S[,S,S]", help="Images are then divided by this.")
@click.option("--method", type=click.Choice(METHODS), help="How to narrow.  [default: auto]")
@click.option("--cluster", type=click.Choice(CLUSTERINGS), help="What m-av and m-logit cluster by.  [default: weight]")
@click.option("--sparsity", type=float, metavar="S", help="First zero the smallest share S of the weights.")
@click.option("--keep", multiple=True, metavar="GLOB", help="Protect the matching layers from every lossy move.")
@click.option("--layer", multiple=True, metavar="GLOB=R", help="Give the matching groups their own retention.")
@click.option("--round-to", type=int, metavar="N", help="Make narrowed widths multiples of N.")
@click.option(
    "--task",
    type=click.Choice(TASKS),
    metavar="NAME",
    help="What the outputs are, where the tool's own reading is wrong.",
)
@click.option("--effort", type=click.Choice(list(EFFORTS)), help="How hard to win accuracy back.  [default: normal]")
@click.option("--moves", metavar="narrow,factor,tokens,blocks", help="What a budget may do.  [default: all]")
@click.option("--plan", metavar="SIZES", help="Build again what a report's `rebuild` names.")
@click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: CPU]")
@click.option("--threads", type=int, metavar="N", help="Threads for onnxruntime and BLAS.  [default: all cores]")
@click.option("--inspect", is_flag=True, help="List the groups and the smallest reachable size; write no model.")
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
    if inspect and compare:
        raise click.UsageError("give --inspect or --compare, not both")
    if out and (inspect or compare):
        raise click.UsageError(f"--{'inspect' if inspect else 'compare'} writes no model: leave out OUT.onnx")
    if not (out or inspect or compare):
        raise click.UsageError("give OUT.onnx, or --inspect, or --compare OTHER.onnx")
    for number in STOPPING:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _stop)
    summary = _run(source, out, compare, report, quiet, options)
    if not quiet and not _say(sys.stdout, f"{summary}\n") and not (out or report):
        raise OutputError("cannot write to standard output")


def _say(stream: TextIO | None, text: str) -> bool:
    """Whether the text was written. A broken stream is closed, or Python would fail on it again as it exits."""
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


def _stop(number: int, frame: object) -> None:
    """Unwind, so that temporary files are removed. A second signal must not interrupt that."""
    for other in STOPPING:
        signal.signal(other, signal.SIG_IGN)
    _say(sys.stderr, "Stopped.\n")
    sys.exit(128 + number)


def _run(
    source: Path, out: Path | None, other: Path | None, page: Path | None, quiet: bool, options: dict[str, Any]
) -> str:
    Options.of(options)  # a usage error need not wait for the imports below
    html = page is not None and check_suffix(page) == ".html"
    # numpy and scipy each bring an OpenBLAS, whose idle threads would spin for 2²⁶ cycles while the other works.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    from . import api
    from .data.readers import folder
    from .io.locate import locate
    from .io.save import check_apart, check_writable, staged

    source, other = locate(source), other and locate(other)
    if page and page.resolve() in (path.resolve() for path in (source, out, other) if path):
        raise UsageError("--report needs a file of its own")
    for path in filter(None, (out, page)):
        check_apart(path, folder.files(options["data"], options["labels"], options["tokenizer"]))
        check_writable(path)
    with _progress_bar(quiet) as progress:
        result = api.compress(source, progress=progress, **options) if out else None
        if other:
            report = api.compare(source, other, progress=progress, **options)
        else:
            report = result.report if result else api.inspect(source, predict=html, progress=progress, **options)
    summary = "" if quiet else str(report)
    with ExitStack() as stack:
        if page:  # written first and renamed last, so that a failure of either leaves both as they were
            stack.enter_context(staged(page)).write_bytes(report.render(page))
        if result and out:
            result.save(out)
    return summary


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Progress | None]:
    """On a terminal only: a log gets none."""
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total)
