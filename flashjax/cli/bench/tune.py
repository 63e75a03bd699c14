"""`flashjax tune`."""

from flashjax.bench.metrics import parse_targets
from flashjax.cli.bench.flags import DEFAULT_LOAD, Load, Output
from flashjax.cli.flags import DEFAULT_OPTIONS, AsJson, EngineFlags, Model
from flashjax.errors import FlashjaxError, require
from flashjax.options import DEMO


def tune(
    *,
    model: Model = DEMO,
    as_json: AsJson = False,
    load: Load = DEFAULT_LOAD,
    options: EngineFlags = DEFAULT_OPTIONS,
) -> None:
    """Find the flags with the best goodput for a load.

    It searches --max-num-seqs, --max-num-batched-tokens and --num-speculative-tokens. Set one of
    them to keep it out of the search.

    Args:
        as_json: Print one JSON object in place of the tables.
    """
    if not load.goodput:
        raise FlashjaxError("there is no target; give one, such as --goodput ttft:2000 tpot:100")
    workload, *others = load.workloads()
    if others:
        raise FlashjaxError("tune takes one load; give one --request-rate and --max-concurrency")
    require(options.nnodes == 1, "--nnodes", options.nnodes, "1, as hosts can run only one engine")

    from flashjax.bench.load import tune as tuning
    from flashjax.bench.load.engines import Engines

    targets = parse_targets(load.goodput)
    engines = Engines(model, options)
    rows, best = tuning.tune(engines, workload, targets)
    flags = tuning.flags(best["settings"])
    setup = {name: fact for name, fact in engines.facts.items() if name not in best["settings"]}
    setup |= load.facts | workload.facts
    good = best["good_requests"]
    Output(as_json=as_json).show("tune", setup, rows, flags=flags if good else None)
    if not good:
        raise FlashjaxError(
            f"no request met the target, and `{flags}` came closest; ease --goodput or the load"
        )
    if not as_json:
        print(f"\n{good} of {workload.num_prompts} requests met the target with:\n{flags}")
