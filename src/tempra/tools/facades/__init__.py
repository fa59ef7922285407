"""What the facades and the server need to know beyond the public API."""
