"""Runs what a Dockerfile says as plain processes, for where no Docker engine is at hand."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv

from tests.server.support import ROOT


def instructions(name, keyword):
    return re.findall(rf"^{keyword} (.*)$", (ROOT / name).read_text(), re.MULTILINE)


def exec_form(instruction):
    return json.loads(instruction[instruction.index("[") :])


def relocated(words, places):
    """A command with a container's addresses and paths replaced by local ones."""
    pattern = re.compile("|".join(map(re.escape, places)))
    return [pattern.sub(lambda found: str(places[found[0]]), word) for word in words]


def context(folder):
    """What `.dockerignore`, which allows by name, lets into a build."""
    folder.mkdir()
    for name in re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def environment(folder):
    """The variables of a new virtual environment that finds this one's packages, but not the project's source."""
    venv.create(folder, symlinks=True)
    next(folder.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(sysconfig.get_path("purelib"))
    return os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}


def succeeds(words, env=None):
    return subprocess.run(words, env=env, capture_output=True).returncode == 0
