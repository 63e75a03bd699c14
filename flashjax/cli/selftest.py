"""`flashjax selftest`."""

from typing import Any

from flashjax.cli.text import DEFAULT_OPTIONS, EngineFlags
from flashjax.errors import FlashjaxError
from flashjax.options import DEMO


def selftest(model: str = DEMO, *, options: EngineFlags = DEFAULT_OPTIONS) -> None:
    """Check the kernels and two answers on this machine, and print a report for a bug.

    Args:
        model: A checkpoint's folder, a Hub id, or demo, the bundled toy.
    """
    from flashjax import selftest as checks
    from flashjax.api import LLM
    from flashjax.loading import Loader

    results: list[bool] = []

    def show(name: str, check: Any) -> None:
        passed, line = checks.run(name, check)
        results.append(passed)
        print(line, flush=True)

    # The kernels come first, while the device's memory is still free.
    abstract = Loader(model, options).model
    print(*checks.environment(), sep="\n")
    for name, check in checks.kernel_checks(abstract.config, abstract.numerics):
        show(name, check)
    with LLM._after(lambda _: None, model, options) as llm:
        print(llm)
        for name, check in checks.answer_checks(llm, hasattr(abstract, "vision")):
            show(name, check)
    if failed := results.count(False):
        raise FlashjaxError(f"{failed} of {len(results)} checks failed; put the report in a bug")
