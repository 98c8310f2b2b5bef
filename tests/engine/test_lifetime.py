"""What happens to an engine's process: pauses, crashes, forks and closing. Each is a real one."""

import gc
import signal
import subprocess
import sys
import time
import weakref

import pytest

from paceline import LLM, SamplingParams
from tests.serving import PATIENCE_SECONDS, Command

PAUSED = """
import sys, time
from paceline import LLM, SamplingParams
from paceline.engine import watchdog

watchdog.STALL_SECONDS = 1.5
with LLM(sys.argv[1]) as llm:
    runner = llm._engine._loop.runner
    run = runner.run

    def slow_once(step):
        runner.run = run
        print("in a step", flush=True)
        sys.stdin.readline()
        time.sleep(0.6)  # so that the caller looks at the engine before this step ends
        return run(step)

    runner.run = slow_once
    print(len(llm.generate(["a", "b"], SamplingParams(max_tokens=2))))
"""

FORKED = """
import gc, os, sys
from paceline import LLM, PacelineError, SamplingParams

params = SamplingParams(max_tokens=2, regex="[a-z]+")
llm = LLM(sys.argv[1], threads=2)
stream = llm.stream("a", SamplingParams(max_tokens=2))
llm.generate("a", params)
if pid := os.fork():
    print("parent", os.waitpid(pid, 0)[1], llm.generate("a", params).output_tokens > 0)
else:
    for call in (lambda: llm.generate("a", params), lambda: next(stream)):
        try:
            call()
        except PacelineError as error:
            print(error)
    llm.close()
    del llm, stream, call
    gc.collect()
    print("child", LLM(sys.argv[1]).generate("a", params).output_tokens > 0, flush=True)
"""

FAULTS = {
    "bug": "Scheduler.commit = None",
    "panic": "Scheduler.commit = lambda *_: sys.exit()",  # like Rust's, it is no `Exception`
    "every step fails": "StepLoop.turn = broken(lambda _: 1 / 0)\n"
    "driver.FAILED_STEPS_TO_GIVE_UP = 1",
    "a step never ends": "StepLoop.turn = broken(lambda _: time.sleep(999))\n"
    "watchdog.STALL_SECONDS = 0.1",
}
SERVE_WITH = """
import sys, time
from paceline.cli.main import main
from paceline.engine import driver, watchdog
from paceline.engine.loop import StepLoop
from paceline.scheduling import Scheduler

def broken(run, turn=StepLoop.turn):
    return lambda loop: setattr(loop.runner, "run", run) or turn(loop)

{}
sys.argv = ["paceline", *sys.argv[sys.argv.index("serve"):]]
main()
"""


def test_a_pause_of_the_whole_process_is_no_stall(tiny_model):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PAUSED, tiny_model()], **pipes) as process:
        assert process.stdout.readline() == "in a step\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        assert process.communicate("\n", PATIENCE_SECONDS)[0] == "2\n"
    assert process.returncode == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_whose_engine_is_beyond_repair_ends_its_requests_and_exits(
    tiny_model, tmp_path, fault
):
    server = Command(
        tmp_path, tiny_model(), under=[sys.executable, "-c", SERVE_WITH.format(FAULTS[fault])]
    )
    try:
        assert server.complete("hi").status_code == (500 if fault == "every step fails" else 503)
        assert server.process.wait(PATIENCE_SECONDS) == 1
        assert server.log.splitlines()[-1].startswith("paceline: the ")
    finally:
        server.close()


def test_a_forked_child_is_told_what_to_do_and_can_do_it(tiny_model):
    command = [sys.executable, "-c", FORKED, tiny_model()]
    printed = subprocess.check_output(command, text=True, timeout=PATIENCE_SECONDS)
    *errors, child, parent = printed.splitlines()
    assert ["load it in the child process" in error for error in errors] == [True, True]
    assert (child, parent) == ("child True", "parent 0 True")


def test_a_closed_model_that_used_a_grammar_is_freed(tiny_model):
    with LLM(tiny_model()) as llm:
        llm.generate("hi", SamplingParams(regex="[a-z]{3}"))
        tokenizer = weakref.ref(llm._engine.model.tokenizer)
    del llm
    deadline = time.monotonic() + 5  # its threads take a moment to end
    while tokenizer() and time.monotonic() < deadline:
        gc.collect()
    assert tokenizer() is None
