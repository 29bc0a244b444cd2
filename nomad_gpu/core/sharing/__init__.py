"""The rules of sharing one device between jobs."""
