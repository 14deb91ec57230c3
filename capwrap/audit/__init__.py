"""The ledger: writing it, reading it and checking it."""
