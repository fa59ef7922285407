"""What the commands share: arguments, cases, processes, timing and the check of outputs."""
