"""Writes reports to loggers and files. Start at `publisher.py`. Nothing here imports Lightning."""
