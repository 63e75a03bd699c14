from flashjax.cli.main import run

raise SystemExit(run())
