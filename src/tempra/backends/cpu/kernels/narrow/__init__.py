"""Matrix products whose weights stay narrow in memory, and are decoded as they are used."""
