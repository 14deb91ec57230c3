"""From capabilities to confinement: a pure plan, and the processes that carry it out."""
