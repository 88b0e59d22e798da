"""Time jaxlik beside its peers, each row in a process of its own."""

import argparse
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks import gpu, machine, report
from benchmarks.catalog import ROWS
from benchmarks.timing import MIN_SIZE, Job, measure

NAMES = list(dict.fromkeys(row.name for row in ROWS))
SCALES = (0.1037, 9.7301)  # sizes that no code was tuned for


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"all by default: {', '.join(NAMES)}")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--scale", type=float, default=1.0, help="multiply every size by this")
    add("--sizes", action="store_true", help="run about a tenth and ten times each size instead")
    add("--repeats", type=int, metavar="N", help="warm repeats; 3 to 9 by default, as time allows")
    add("--markdown", type=Path, metavar="FILE", help="write the table here too")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios")
    args = parser.parse_args()
    known = gpu.SIZES if args.device == "gpu" else NAMES
    if unknown := [name for name in args.rows if name not in known]:
        parser.error(f"unknown row {', '.join(unknown)}; the rows are {', '.join(known)}")
    if args.device == "gpu" and (args.sizes or args.chart):
        parser.error("--sizes and --chart are for --device cpu")
    if not args.scale > 0 or (args.repeats is not None and args.repeats < 1):
        parser.error("--scale and --repeats must be positive")
    return args


def jobs(args: argparse.Namespace) -> Iterator[Job]:
    for index, row in enumerate(ROWS):
        if row.name in (args.rows or NAMES):
            for factor in SCALES * row.sweeps if args.sizes else [1]:
                size = max(MIN_SIZE, round(row.size * args.scale * factor))
                yield Job(index, size, args.repeats)


def on_cpu(args: argparse.Namespace) -> tuple[str, bool]:
    """The report, and whether every row ran and counts."""
    here = machine.in_new_process(machine.inspect)
    lines, crashed = [], []
    for job in jobs(args):
        label = f"{job.row.name}: {job.row.workload.format(f'{job.size:,}')}"
        print(label, file=sys.stderr)
        try:
            lines += report.lines(machine.in_new_process(measure, job))
        except Exception:  # one broken row must not cost the minutes spent on the others
            traceback.print_exc()
            crashed.append(f"Failed to run {label}.")

    parts = [report.table(lines, here.bandwidth), *crashed, here.description, report.NOTES]
    if args.chart and lines:
        report.chart(lines, here.description, args.chart)
    is_sound = not crashed and not any(line.timing and line.ratio is None for line in lines)
    return "\n\n".join(parts), is_sound


def main() -> None:
    args = parse()
    device = gpu.first_gpu() if args.device == "gpu" else None
    machine.configure()
    text, is_sound = (
        gpu.run(device, args.rows, args.scale, args.repeats) if device else on_cpu(args)
    )
    print(text)
    if args.markdown:
        args.markdown.write_text(text + "\n", encoding="utf-8")
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
