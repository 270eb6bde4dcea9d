"""How well a model ranks problems that it has not seen."""

from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.models.model import Model
from kernelrank.training.dataset import Dataset
from kernelrank.training.metrics import fixed_order, summary


def evaluate(model: Model, data: Dataset) -> dict[str, Any]:
    seen = data.among(model.trained_on or ())
    test = data.cases(~seen & data.judgeable)
    if not len(test):
        raise InputError("the model trained on every fully timed problem here: collect or import others")
    fixed = fixed_order(data.cases(seen) if seen.any() else test)[test.instance]
    return {
        "problems": len(test),
        "regret": summary(test.regret(test.scores(model))),
        "beside": {"fixed_order": {"regret": summary(test.regret(fixed))}},
    }
