from cudrv.cli import main

raise SystemExit(main())
