"""Exec rules: every program that a sandbox starts is judged once the kernel has loaded it, before it runs.

stops       holds a thread from its execve to that moment
processes   reads the facts, which nothing inside can change by then
images      tells what a file is: a loader, a copy of a program with rules, a script's interpreter
warden      puts the facts to the mediator, and remembers what each process was started as
"""
