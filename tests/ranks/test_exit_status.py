"""A loss that no call could raise makes the exit status 1."""

import subprocess
import sys

import tensoryard as ty

# One interpreter, since importing torch takes seconds. Each case is a fork that exits as a program does.
PROGRAM = """
import atexit, multiprocessing, os, sys, torch, tensoryard as ty
from contextlib import suppress
ty.save, ty.TableWriter

def in_a_child(code):
    process = multiprocessing.get_context("fork").Process(target=exec, args=(code, globals()))
    process.start()
    process.join()
    sys.exit(process.exitcode)

for name, code in CASES.items():
    if (child := os.fork()) == 0:
        os.dup2(os.open(name + ".log", os.O_WRONLY | os.O_CREAT), 2)
        atexit.register(print, "hook", file=open(name + ".out", "w"))
        path, schema = name, {"x": ty.Text()}
        exec(code)
        break
    print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
LOSSES = {
    "last_save": "os.mkdir(path); open(path + '/step-00000001', 'w'); ty.Checkpoints(path).save(1, {})",
    "dropped_save": "ty.save_async({}, 'file/x'); ty.save_async({'w': torch.ones(5_000_000)}, path)",
    "unclosed": "writer = ty.TableWriter(path, schema); writer.put(['a']); writer.flush(); writer.put(['b'])",
    "ungathered": "with ty.RankWriter(path, schema) as writer: writer.put(['a'])\ndel writer",
    "exit_inside_with": "with ty.TableWriter(path, schema) as w: w.put(['a']); sys.exit(0)",
    "child": "in_a_child('w = ty.TableWriter(path, schema); w.put([path])')",
    "childs_save": "in_a_child('s = ty.save_async({}, \"file/x\")')",
}
NO_LOSSES = {
    "flushed": "with ty.TableWriter(path, schema) as w: w.put(['a']); w.flush(); sys.exit(0)",
    "careful_child": "in_a_child('w = ty.TableWriter(path, schema); w.put([path]); w.close()')",
    "heard": "with suppress(OSError): ty.save_async({}, 'file/x').wait()",
    "late_close": "w = ty.TableWriter(path, schema); w.put(['a']); atexit.register(w.close)",
}


def test_only_a_loss_fails_the_process_and_its_own_clean_up_still_runs(tmp_path):
    (tmp_path / "file").touch()
    program = f"CASES = {LOSSES | NO_LOSSES!r}" + PROGRAM
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    statuses = dict(line.split() for line in result.stdout.splitlines())
    assert statuses == dict.fromkeys(LOSSES, "1") | dict.fromkeys(NO_LOSSES, "0"), result.stderr
    assert all((tmp_path / f"{name}.out").read_text().startswith("hook") for name in statuses)
    assert "step-00000001 failed, and nothing waited" in (tmp_path / "last_save.log").read_text()
    assert "1 records for" in (tmp_path / "unclosed.log").read_text()
    assert ty.load(tmp_path / "dropped_save")["w"].all()
