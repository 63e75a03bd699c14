from flashjax.cli.main import main

raise SystemExit(main())
