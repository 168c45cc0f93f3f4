"""An accelerate config or a DeepSpeed JSON as keys of a spec, with an account of every key that it held."""

from pathlib import Path

from zlaunch.starter.convert import batch, leftovers, machines, optimizer, precision, zero
from zlaunch.starter.convert.ledger import Ledger
from zlaunch.starter.convert.reading import read_configs


def convert(source: Path) -> Ledger:
    ledger = Ledger(*read_configs(source))
    leftovers.set_aside_unused_sections(ledger)
    ranks = machines.carry(ledger)
    batch.carry(ledger, ranks)
    optimizer.carry(ledger)
    precision.carry(ledger)
    zero.carry(ledger)
    leftovers.explain(ledger)
    return ledger
