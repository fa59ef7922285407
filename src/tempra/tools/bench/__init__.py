"""`tempra bench`: the time of a run, and of each kernel."""
