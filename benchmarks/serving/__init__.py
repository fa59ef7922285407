"""`tempra serve` under load, from clients on the same machine."""

COMMANDS = {
    "serving": ("throughput", "the server's latency and requests a second"),
    "overload": ("overload", "the server at twice its capacity, with careless clients"),
}
