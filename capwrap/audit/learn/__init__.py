"""From a watched session to a profile: `uses` reads the ledger, `cover` chooses, and `draft` writes."""
