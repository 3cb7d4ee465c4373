"""What a thousand small additions do to the next one, and to search."""

import statistics
import tempfile
from pathlib import Path

import streamhash as sh
from benchmarks.common import duration, heading, learnable, median_times, row, timed, times

SIZE = 100


def main(store, start_rows):
    sh.BCLDL().fit(*learnable(10_000)).add(*learnable(SIZE))  # loads the kernels
    model = sh.BCLDL().fit(*learnable(start_rows), store=store)
    taken = [timed(model.add, *learnable(SIZE, seed=1 + step), key=f"batch {step}")[0] for step in range(1020)]
    title = f"{start_rows:,} rows"
    for work, late, early in (
        ("`add` 1001 against `add` 1", taken[1000], taken[0]),
        ("mean of the next 20 against the first 20", statistics.mean(taken[1000:]), statistics.mean(taken[:20])),
    ):
        row(title, work, duration(late), duration(early), times(late / early))
    scattered, compacted = sh.load(store), sh.load(store)
    compacted.compact()
    queries = model.transform(learnable(1000, seed=9999)[0])
    for count, calls in ((1, 200), (1000, 1)):
        searches = (
            lambda index=one.index_, count=count, calls=calls: [
                index.search(queries[at : at + count], 30) for at in range(calls)
            ]
            for one in (scattered, compacted)
        )
        late, early = median_times(*searches)
        row(
            title,
            f"search for {count} against after `compact`",
            duration(late / calls),
            duration(early / calls),
            times(late / early),
        )


if __name__ == "__main__":
    heading(f"After 1000 additions of {SIZE} rows", "Fitted on", "Work", "Time", "Against", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1000, 1_000_000):
            main(Path(folder, str(rows)), rows)
