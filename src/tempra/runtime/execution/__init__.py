"""What every driver builds on: sizes, argument tables, plans and the placement of weights."""
