"""The user's own settings for an agent CLI: single values out of them, and copies for the private home.

These files hold logins. Read them only after the sandbox's processes are forked, and quote none of their text
in an error.
"""

from capwrap.profile.settings.copies import copy_settings
from capwrap.profile.settings.endpoints import Endpoint, find_endpoint
from capwrap.profile.settings.entries import HomeEntry, parse_home
from capwrap.profile.settings.private_home import write_file
from capwrap.profile.settings.sources import Found, first_value

__all__ = [
    "Endpoint",
    "Found",
    "HomeEntry",
    "copy_settings",
    "find_endpoint",
    "first_value",
    "parse_home",
    "write_file",
]
