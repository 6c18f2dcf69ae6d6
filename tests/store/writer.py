"""The other process of test_processes.py: python -m tests.store.writer TASK ATLAS ..."""

import errno
import itertools
import os
import shutil
import signal
import sys
import traceback

import embryodb
from embryodb.atlas import transaction
from embryodb.core.indexing import build_lineage
from embryodb.store.locks import commit_lock
from embryodb.store.specimens import Specimen, write_lineage, write_specimen
from tests.toys import add, random_links, toy

CHANGES = {
    "create": lambda atlas: add(atlas, "new"),
    "replace": lambda atlas: add(atlas, "a", build_lineage(**random_links(0, 30))),
    "gc": lambda atlas: embryodb.gc(atlas, keep=0),
}


def interrupt_each_step(atlas, change, how):
    """Make the change on copy after copy, in a child that fails at its first, second, ... step on the disk."""
    add(f"{atlas}-warm", "loads what the children need")
    for step in itertools.count():
        copy = f"{atlas}-{step}"
        if os.path.exists(atlas):
            shutil.copytree(atlas, copy)
        if not (child := os.fork()):
            os._exit(_fail_at(step, how, change, copy))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status)
        if status == 0:
            return


def _fail_at(step, how, change, atlas):
    steps = itertools.count()

    def guarded(call):
        def wrapper(*arguments, **options):
            if next(steps) == step:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")
            return call(*arguments, **options)

        return wrapper

    os.fsync, os.replace = guarded(os.fsync), guarded(os.replace)
    if change == "gc":
        os.unlink = guarded(os.unlink)
    try:
        CHANGES[change](atlas)
    except OSError:
        return 1
    except BaseException:
        traceback.print_exc()
        return 2
    return 0


def contend(atlas, name):
    """Add specimens of one's own, and add to one that all share. Print what was acknowledged."""
    print("ready", flush=True)
    sys.stdin.readline()
    for number in range(3):
        add(atlas, f"{name}{number}")
        print("added", f"{name}{number}")
        try:
            with transaction(atlas, "import", {}) as run:
                if "shared" not in run.snapshot.specimens:
                    write_specimen(run, Specimen("shared", "live"))
            embryodb.annotate(atlas, "shared", set=[f"{name}{number}=1"])
            print("set", f"{name}{number}")
            embryodb.compact(atlas) if number % 2 else embryodb.gc(atlas, keep=0)
        except embryodb.ConflictError:
            pass


def stall(atlas):
    """Write files, take the commit lock, and wait to be killed."""
    with transaction(atlas, "import", {}) as run, commit_lock(run.root):
        write_lineage(run, "stalled", toy())
        print("ready", flush=True)
        sys.stdin.readline()


if __name__ == "__main__":
    task, atlas, *rest = sys.argv[1:]
    {"interrupt": interrupt_each_step, "contend": contend, "stall": stall}[task](atlas, *rest)
