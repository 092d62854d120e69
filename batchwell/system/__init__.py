"""What Batchwell asks of the operating system: processes, threads, folders, ports and more."""
