"""The worker process: one runner on one card, answering its supervisor until it is killed."""

from kernelrank.core.child import parent_connection
from kernelrank.core.errors import KernelrankError


def main() -> None:
    connection = parent_connection()
    setup, card = connection.recv()
    try:
        runner = setup.open(card)
        while True:
            verb, argument = connection.recv()
            if verb == "measure":
                reply = runner.measure(argument, lambda label: connection.send(("announce", label)))
            else:
                reply = runner.probe() if verb == "probe" else runner.room_for(argument)
            connection.send(("reply", reply))
    except KernelrankError as error:
        connection.send(("error", error))


if __name__ == "__main__":
    main()
