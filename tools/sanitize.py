"""Runs every kind of kernel under compute-sanitizer: python -m tools.sanitize [CHECKER ...]"""

import argparse
import subprocess
import sys
from pathlib import Path

CHECKERS = ("memcheck", "racecheck", "initcheck", "synccheck")
ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkers", nargs="*", default=CHECKERS, help=f"default: {' '.join(CHECKERS)}")
    failed_checkers = []
    for checker in parser.parse_args().checkers:
        sanitizer = ["compute-sanitizer", f"--tool={checker}", "--error-exitcode=1", "--report-api-errors=no"]
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "sanitize", "--require-gpu"]
        if subprocess.run([*sanitizer, *tests], cwd=ROOT, check=False).returncode:
            failed_checkers.append(checker)
    sys.exit(f"failed: {', '.join(failed_checkers)}" if failed_checkers else 0)


if __name__ == "__main__":
    main()
