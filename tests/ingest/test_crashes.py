import subprocess
import sys


def test_the_run_after_a_kill_or_a_failed_write_ends_in_the_clean_state(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.crash", "--kills", "12", "--full", "6"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
