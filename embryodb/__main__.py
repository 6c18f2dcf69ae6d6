from embryodb.cli import main

raise SystemExit(main())
