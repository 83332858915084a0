from roboeval.cli.main import main

main()
