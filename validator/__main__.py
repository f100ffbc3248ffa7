from validator.cli.main import main

main()
