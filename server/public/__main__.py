from mlaserve.server.cli.main import main

main()
