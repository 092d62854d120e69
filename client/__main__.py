"""`python -m client`: the `batchwell` command, wherever its script was installed."""

from client.cli import main

main()
