"""The dispatcher in a program that uses HIP itself, as PyTorch does."""

import json

import pytest

from helpers.faults import matvec
from helpers.hip_scripts import run_script

SET_UP = """
    import threading
    from kernelrank.serving import Dispatcher
    runtime().hipSetDevice(3)
    problem = json.loads(sys.argv[2])
    dispatcher = Dispatcher(sys.argv[1], device=sys.argv[3], tune=True, cache=sys.argv[4])
    buffers = {name: dispatcher.device.allocate(4096) for name in ("a", "b", "out")}
    for address in buffers.values():
        dispatcher.device.write(address, b"\\0\\0\\x80\\x3f" * 1024)
"""


def dispatch(standin, device, script, instances):
    catalog = standin.built(standin.arguments(instances))[2]
    arguments = catalog, json.dumps(matvec()), device, standin.command.folder / "winners"
    return run_script(standin.env | {"STANDIN_CARDS": "8"}, SET_UP + script, *arguments)[0]


@pytest.mark.parametrize(("device", "card"), [("auto", 3), ("hip:0", 0), ("hip:5", 5)])
def test_the_caller_stays_on_its_card(standin, device, card):
    script = """
    seen = [current_card()]
    for _ in range(2):
        record = dispatcher.launch(problem, **buffers)
        seen.append(current_card())
    try:
        dispatcher.launch(problem, a=buffers["a"])
    except KernelrankError:
        seen.append(current_card())

    def on_another_thread():
        runtime().hipSetDevice(6)
        dispatcher.launch(problem, **buffers)
        seen.append(current_card())

    (thread := threading.Thread(target=on_another_thread)).start()
    thread.join()
    dispatcher.close()
    show(*seen, current_card())
    show(record.instance, record.timed, record.skipped, used_cards())
    """
    shown = dispatch(standin, device, script, {"slow": ("good", 9), "quick": ("good", 3)})
    assert shown == [[3, 3, 3, 3, 6, 3], ["quick", True, [], [card]]]


def test_a_refusal_that_the_dispatcher_gets_over_is_not_left_for_pytorch(standin):
    script = """
    device, launch = dispatcher.device, dispatcher.device.launch
    refusals = iter([(0, 1, 1)])
    dispatcher._choices._tunes = False
    device.launch = lambda function, grid, *rest: launch(function, next(refusals, grid), *rest)
    record = dispatcher.launch(problem, **buffers)
    show(record.instance, record.skipped, runtime().hipGetLastError())
    """
    shown = dispatch(standin, "auto", script, {"first": ("good", 3), "second": ("good", 3)})
    assert shown == [["second", [["first", "hipErrorInvalidValue while launching"]], 0]]
