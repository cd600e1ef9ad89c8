from onnxseq.cli import main

raise SystemExit(main())
