"""The problems of word_problems.yaml. Only lm-eval imports this."""

import importlib
from typing import Any

from mlaserve.server.testmodel.problems import make_problems


def load(**_: Any) -> dict[str, Any]:
    rows = [{"prompt": problem.prompt, "answer": problem.answer} for problem in make_problems(1000)]
    return {"test": importlib.import_module("datasets").Dataset.from_list(rows)}  # lm-eval brings that package
