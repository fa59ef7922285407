"""What faces the clients: HTTP and gRPC, their limits, and the processes that run them."""
