"""The engine thread's CPU time for a decode step, on a GPU's path with the device stubbed.

    python benchmarks/engine/step_overhead.py [--against CHECKOUT] [NAME=VALUE ...]

The time is `time.thread_time` inside `LLM.generate`, over enough steps for each sequence to cross
page boundaries. It includes JAX's dispatch, but neither the device's work nor waiting for it.
`stub_device.py` says what is stubbed.
"""

from collections import defaultdict

from stub_runs import DRAFTS, Result, next_result, parser_for, turns, worker


def describe(result: Result) -> str:
    return f"{result.cpu_ms:6.2f} ms ({result.rows:.1f} rows, {result.tokens:.1f} tokens)"


def main() -> None:
    parser = parser_for(__doc__, steps=128, step_ms=0)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64, 256])
    arguments = parser.parse_args()
    results = defaultdict[tuple[str, str, int], list[Result]](list)
    for name, mode, job in turns(arguments, arguments.sequences):
        with worker(job) as process:
            for sequences in job.sequences:
                results[name, mode, sequences].append(next_result(process))

    print("CPU time for a step (and for each sequence, the rows run and the tokens gained)")
    for mode in DRAFTS:
        for sequences in arguments.sequences:
            this = Result.median(results["this", mode, sequences])
            line = f"{mode:>9}, {sequences:3} sequences: {describe(this)}"
            if arguments.against:
                other = Result.median(results["other", mode, sequences])
                line += f"; other {describe(other)}; ratio {other.cpu_ms / this.cpu_ms:.1f}"
            print(line)


if __name__ == "__main__":
    main()
