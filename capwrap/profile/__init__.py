"""From files, flags and facts about the host to workflow states."""
