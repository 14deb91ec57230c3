"""Exec rules: every program that a sandbox starts is judged once the kernel has loaded it, before it runs.

`stops` holds a thread from its execve to that moment, and `interval` uses the time between. `survey` reads
the facts, which nothing inside can change by then, with `tracee`, `processes` and `images`. `warden` puts
them to the mediator, and `runs` remembers what each process was started as.
"""
