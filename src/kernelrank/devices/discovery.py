"""Finding this machine's devices."""

import logging
import re

from kernelrank.core.errors import InputError, brief
from kernelrank.devices import cpu, cuda, hip
from kernelrank.devices.base import Card, Device, Unavailable

_BACKENDS = {"hip": hip, "cuda": cuda, "cpu": cpu}

log = logging.getLogger(__name__)


def find_cards(choice: str = "auto") -> list[Card]:
    """The cards for `auto`, `hip`, `cuda` or `cpu`, or only some of them, as in `hip:0,2`."""
    if choice == "auto":
        return _automatic()
    if not re.fullmatch(r"(hip|cuda|cpu)(:\d{1,4}(,\d{1,4})*)?", choice):
        raise InputError(
            f"unknown device {brief(choice)}: use auto, hip, cuda or cpu, or cards as in hip:0,2"
        )
    kind, _, ordinals = choice.partition(":")
    cards: list[Card] = _BACKENDS[kind].cards()
    wanted = sorted({int(text) for text in ordinals.split(",")}) if ordinals else range(len(cards))
    if wanted[-1] >= len(cards):
        raise InputError(f"there is no {kind}:{wanted[-1]}: the visible cards are 0 to {len(cards) - 1}")
    return [cards[i] for i in wanted]


def find_card(choice: str = "auto") -> Card:
    """The first card that `choice` numbers, or the calling thread's current card if it numbers none."""
    cards = find_cards(choice)
    return cards[0 if ":" in choice else _BACKENDS[cards[0].kind].current_ordinal()]


def _automatic() -> list[Card]:
    for backend in (hip, cuda):
        try:
            cards: list[Card] = backend.cards()
        except Unavailable as error:
            if not error.expected:  # a GPU node that quietly timed its CPU would waste the night
                raise
        else:
            return cards
    log.info("no GPU found: using the CPU")
    return cpu.cards()


def open_device(card: Card) -> Device:
    device: Device = _BACKENDS[card.kind].open_card(card)
    return device
