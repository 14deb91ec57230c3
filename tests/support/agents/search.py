"""Looking for a secret where it must not be."""

# Everything that a process inside can learn of the others, as one variable or argument a line.
READ_PROC = "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n'"


def files_holding(folder, *texts):
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]
