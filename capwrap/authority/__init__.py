"""Who may do what. Everything here is pure: no I/O, and the clock is an argument."""
