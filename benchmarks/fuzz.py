"""Fuzz capwrap's own parsers with atheris (`pip install atheris`). From the repository's root:

    PYTHONPATH=. python benchmarks/fuzz.py [--seconds N] [TARGET...]

Each input that breaks an invariant is saved in tests/fuzz/findings, where the test suite replays it.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["capwrap"]):
    from tests.fuzz import targets

BY_NAME = {target.__name__: target for target in targets.SEEDS}
FINDINGS = Path(targets.__file__).with_name("findings")


def fuzz(name: str, corpus: Path, seconds: int) -> None:
    """libFuzzer ends the process, so each target has its own."""
    for at, seed in enumerate(targets.SEEDS[BY_NAME[name]]):
        (corpus / str(at)).write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-max_len=4096", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={FINDINGS}/{name}-", *limits], BY_NAME[name])
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"of: {', '.join(BY_NAME)}")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default 60)")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if stray := set(options.names) - BY_NAME.keys():
        parser.error(f"no such target: {min(stray)}")
    if options.corpus:
        fuzz(options.names[0], options.corpus, options.seconds)
    FINDINGS.mkdir(exist_ok=True)
    found = False
    for name in options.names or BY_NAME:
        with tempfile.TemporaryDirectory() as corpus:
            argv = [sys.executable, __file__, name, f"--seconds={options.seconds}", f"--corpus={corpus}"]
            done = subprocess.run(
                argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
            )
        runs = re.search(r"number_of_executed_units: (\d+)", done.stdout)
        verdict = "a finding" if done.returncode else "no finding"
        print(f"{name}: {int(runs[1]) if runs else 0:,} inputs, {verdict}", flush=True)
        if done.returncode:
            found = True
            print(
                done.stdout.partition("=== Uncaught Python exception: ===")[2][:1500] or done.stdout[-1500:]
            )
    sys.exit(found)


if __name__ == "__main__":
    main()
